// The subcommands of `stretto`. Each declares its flags, and returns what to do once they are
// parsed.
#pragma once

#include <functional>

namespace CLI {
class App;
}

namespace stretto::detail::inline apps {

/// Returns the exit status. A UsageError becomes one line and status 2, and any other, status 1.
using Action = std::function<int()>;

Action define_run(CLI::App& command);
Action define_train(CLI::App& command);
Action define_status(CLI::App& command);
Action define_attach(CLI::App& command);
Action define_stop(CLI::App& command);
Action define_eval(CLI::App& command);
Action define_tokenize(CLI::App& command);
Action define_plan(CLI::App& command);
Action define_demo(CLI::App& command);
Action define_export(CLI::App& command);
Action define_inspect(CLI::App& command);
Action define_doctor(CLI::App& command);
Action define_agent(CLI::App& command);

}  // namespace stretto::detail::inline apps
