// Lets a storage be read again, after it was marked to throw on access.
#pragma once

#include <c10/core/StorageImpl.h>
#include <torch/version.h>

namespace stretto::detail::inline strategies {

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14

inline void allow_access(c10::StorageImpl& storage) { storage.clear_data_ptr_access_error_msg_(); }

#else

// LibTorch 2.11 can set the mark and has no call that clears it. An explicit instantiation may name
// a private member, and its friend hands that out.
bool& access_mark(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* member>
struct AccessMark {
  friend bool& access_mark(c10::StorageImpl& storage) { return storage.*member; }
};
template struct AccessMark<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

inline void allow_access(c10::StorageImpl& storage) { access_mark(storage) = false; }

#endif

}  // namespace stretto::detail::inline strategies
