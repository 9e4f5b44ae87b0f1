// hp-opt: compiles an export into a plan or, without --mesh, runs single passes as mlir-opt does.

#include "Version.h"
#include "tools/flags/Flags.h"
#include "tools/hp-opt/Compile.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <iostream>
#include <span>

#include <unistd.h>

static constexpr const char *kFooter = R"(Example:
  hp-opt export/model.mlir --mesh dp=2,fsdp=4 --microbatches 2 -o model.plan
  hp-opt export/model.mlir --mesh fsdp=8 --target cuda --param-dtype bf16 -o model.plan

Without --mesh, hp-opt is an mlir-opt with a flag for each pass; --help-hidden lists them:
  hp-opt export/model.mlir --hp-apply-mesh=mesh=dp=2 --hp-propagate-placements)";

static void describe(CLI::App &app, hp::CompileJob &job) {
  hp::CompileOptions &options = job.options;
  app.set_version_flag("--version", std::string("hp-opt ") + hp::kVersion);
  app.footer(kFooter);
  app.get_formatter()->enable_footer_formatting(false);
  app.add_option("model", job.input, "The model.mlir that hp-export wrote")->required();
  app.add_option("-o,--output", options.planPath, "The plan to write")->type_name("FILE");
  app.add_option("--mesh", options.mesh,
                 "Axes, outermost first. dp and fsdp split the batch, and fsdp stores weights in "
                 "shards; cp splits the sequence; tp splits weights and the work on them; pp "
                 "splits the layers")
      ->type_name("AXIS=SIZE,...")
      ->required();
  app.add_option("--target", options.target, "The kind of device that each rank computes on")
      ->type_name("cpu|cuda")
      ->capture_default_str();
  app.add_option("--param-dtype", options.paramDtype,
                 "Gathers weights and computes in this type, beside float32 master weights; by "
                 "default the export's")
      ->type_name("bf16|f32");
  app.add_option("--reduce-dtype", options.reduceDtype,
                 "Sums gradients and activations in this type, over ranks and micro-batches")
      ->type_name("bf16|f32")
      ->capture_default_str();
  app.add_option("--microbatches", options.microbatches,
                 "Splits the global batch in time, and accumulates gradients")
      ->capture_default_str();
  app.add_option("--place", options.pins,
                 "Pins parameters: GLOB=AXIS:shard(D) or GLOB=AXIS:replicate; repeatable")
      ->type_name("PIN")
      ->allow_extra_args(false);
  app.add_option("--schedule", options.schedule, "The order of a pipeline's work")
      ->type_name("gpipe|1f1b|interleaved|zb-h1|zbv|auto")
      ->capture_default_str();
  app.add_option("--chunks", options.chunks, "Stages for each pipeline rank")
      ->check(CLI::Range(1, 1024).description(""));
  auto addModules = [&](const char *flag, std::vector<std::string> &modules, const char *help) {
    app.add_option(flag, modules, help)
        ->type_name("MODULE,...")
        ->delimiter(',')
        ->allow_extra_args(false);
  };
  addModules("--split", options.split,
             "The modules that begin stages; by default cuts are balanced");
  addModules("--transpose", options.transpose,
             "Runs this first block on all pipeline ranks (MPipe Transpose); or 'inputs'");
  app.add_option("--transpose-share", options.transposeShare, "Which micro-batches they share")
      ->type_name("all|first");
  app.add_option("--transpose-backward", options.transposeBackward, "Who runs the block's backward")
      ->type_name("recompute|owner");
  app.add_flag("--strict", options.strict, "Refuses to gather for an op without a sharding rule");
  app.add_option("--recompute", options.recompute,
                 "Computes activations again in the backward: those of each repeated block, or "
                 "what --memory-limit calls for. By default auto under a limit, and otherwise none")
      ->type_name("none|block|auto");
  app.add_option("--memory-limit", options.memoryLimit,
                 "The most memory for each rank, such as 20GiB; the plan fits, or is refused")
      ->transform([](const std::string &text) {
        return std::to_string(hp::flags::parseSize("--memory-limit", text));
      })
      ->type_name("BYTES");
  app.add_flag("--keep-gathered", options.keepGathered,
               "Gathers fsdp's weights once a step: less traffic, more memory");
  app.add_flag("--no-fuse", options.noFuse, "Generates no kernels: every call goes to ATen");
  app.add_option("--bucket-size", options.bucketBytes,
                 "Caps a unit of parameters outside repeated blocks (default 64MiB)")
      ->transform([](const std::string &text) {
        return std::to_string(hp::flags::parseSize("--bucket-size", text));
      })
      ->type_name("BYTES");
  app.add_option("--report", options.reportPath, "Writes what the plan will do, as JSON")
      ->type_name("FILE.json");
  app.add_flag("--explain", options.explain,
               "Prints each collective's source line, placements and bytes");
  app.add_option("--dump-ir", job.dumpFolder, "Writes the IR after each pass into this folder")
      ->type_name("DIR");
}

/// Any flag of the compiler's own asks for it, so that a forgotten --mesh gets a plain answer.
static bool asksToCompile(const CLI::App &app, std::span<char *> words) {
  if (words.empty())
    return isatty(STDIN_FILENO) != 0;
  return std::ranges::any_of(words, [&](std::string_view word) {
    std::string name(word.substr(0, word.find('=')));
    return name == "-h" || (word.ends_with(".plan") && !word.starts_with("-")) ||
           (name.starts_with("--") && hp::flags::Word(word).optionIn(app));
  });
}

static int run(int argc, char **argv) {
  hp::CompileJob job;
  CLI::App app("Compiles an exported training step into a plan for a mesh of ranks.", "hp-opt");
  describe(app, job);
  if (!asksToCompile(app, std::span(argv, argc).subspan(1)))
    return hp::runPasses(argc, argv) ? 0 : 1;
  try {
    hp::flags::parse(app, argc, argv);
  } catch (const CLI::Success &done) {
    return app.exit(done);
  }
  if (job.options.planPath.empty() && job.options.reportPath.empty() && job.dumpFolder.empty() &&
      !job.options.explain)
    throw CLI::RequiredError("-o");
  if (job.options.recompute == "auto" && job.options.memoryLimit == 0)
    std::cerr << "hp-opt: warning: --recompute auto recomputes nothing without --memory-limit\n";
  return hp::compile(job) ? 0 : 1;
}

int main(int argc, char **argv) {
  try {
    return run(argc, argv);
  } catch (const CLI::ParseError &error) {
    std::cerr << "hp-opt: error: " << error.what() << "; see hp-opt --help\n";
  } catch (const std::exception &error) {
    std::cerr << "hp-opt: error: " << error.what() << "\n";
  }
  return 1;
}
