// UCX, set up for one rank. Stretto's settings are defaults: a UCX_* variable wins over each.
#pragma once

#include <memory>
#include <string_view>

#include <ucp/api/ucp.h>

#include "stretto/transports/ucx/ucx_fabric.hpp"

namespace stretto::detail::inline transports {

using UcxContext = std::unique_ptr<ucp_context, void (*)(ucp_context_h)>;

UcxContext open_ucx_context(const UcxOptions& options);
/// False if that context has shared memory alone.
bool may_open_port(const UcxOptions& options);

/// Throws unless `status` is UCS_OK. `action` completes "UCX could not ...".
void check_ucx(ucs_status_t status, std::string_view action);

}  // namespace stretto::detail::inline transports
