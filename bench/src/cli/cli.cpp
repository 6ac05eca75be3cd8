#include "cli/cli.hpp"

#include <CLI/CLI.hpp>

#include <map>

#include "cli/flags.hpp"
#include "job/job.hpp"

namespace mpx::bench {
namespace {

class AppFlags final : public Flags {
 public:
  explicit AppFlags(CLI::App& app) : app_(app) {}

  void add(Text names, Text kind, Text help, std::function<void(Text)> take) override {
    const auto checked = [take = std::move(take),
                          flag = names.substr(names.find("--"))](Text text) {
      try {
        take(text);
      } catch (const std::exception& error) {
        throw UsageError(flag.substr(0, flag.find(',')) + ": " + error.what());
      }
    };
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): it loses a std::function in CLI11.
    app_.add_option_function<std::string>(names, checked, help)->type_name(kind)->take_last();
  }

  // The path is stored as it is parsed, so that a later usage error can be written to it.
  void add_path(Text names, Text help, std::string& path) {
    const auto fault = [](Text text) { return text.empty() ? "the file's name is empty" : ""; };
    app_.add_option(names, path, help)
        ->type_name("FILE")
        ->take_last()
        ->trigger_on_parse()
        ->check(fault);
  }

  void add_switch(Text names, Text help, std::function<void(bool)> take) override {
    app_.add_flag_function(
        names, [take](std::int64_t count) { take(count > 0); }, help);
  }

  void add_words(Text name, Text help, std::vector<std::string>& words) override {
    app_.add_option(name, words, help)->type_name("");
  }

  void exclude(Text flag, const std::vector<std::string>& others) override {
    for (Text other : others) app_.get_option(flag)->excludes(other);
  }

 private:
  CLI::App& app_;
};

}  // namespace

Command parse_command(int argc, const char* const* argv, int ranks, ResultPaths& paths) {
  CLI::App app(
      "Times mpx's collectives over a range of sizes, and checks their results.\n"
      "Run it under mpirun.",
      "mpx-bench");
  app.set_version_flag("--version", "mpx-bench " + std::string(version()));
  std::map<const CLI::App*, Finisher> finishers;
  const auto add_command = [&](CLI::App* command, Finisher (*add_flags)(Flags&, int)) {
    AppFlags flags(*command);
    finishers[command] = add_flags(flags, ranks);
    flags.add_path("-J,--output_file,--json",
                   "Also write the results as JSON; - is standard output", paths.json);
    if (add_flags == add_sweep_flags || add_flags == add_check_flags) {
      flags.add_path("--report", "Also write them as a web page", paths.page);
      flags.add_path("--baseline",
                     "Fail with fewer ranks or hosts, or less bandwidth, than this -J file has",
                     paths.baseline);
    }
  };
  add_command(&app, add_sweep_flags);
  add_command(
      app.add_subcommand("check", "Test every collective, type and algorithm for exact bits"),
      add_check_flags);
  add_command(app.add_subcommand("step", "Time a whole step of the sharded optimizer"),
              add_step_flags);
  add_command(app.add_subcommand("replay", "Show what each setting does to your own gradients"),
              add_replay_flags);
  app.require_subcommand(0, 1);
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return Notice{app.help()};
  } catch (const CLI::CallForVersion& request) {
    return Notice{request.what() + std::string("\n")};
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what() + std::string(" (see --help)"));
  }
  if (app.get_subcommands().empty()) return finishers[&app]();
  if (!app.parse_order().empty()) {
    throw UsageError(app.parse_order().front()->get_name() + " stands before '" +
                     app.get_subcommands().front()->get_name() + "'; put its flags after it");
  }
  return finishers[app.get_subcommands().front()]();
}

}  // namespace mpx::bench
