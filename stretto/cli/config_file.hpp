// --config: a command's flags, from TOML files. A key is a flag's name and is read by that flag, so
// every flag has its key without being listed anywhere.
#pragma once

namespace CLI {
class App;
}

namespace stretto::detail {

/// Flags win over files, and a later file over an earlier. The keys of `train` that `command` lacks
/// are passed over, so that one file serves every command.
void add_config_flag(CLI::App& command);

}  // namespace stretto::detail
