// hp-run: trains a model by running its plan.

#include "Version.h"
#include "runtime/train/Training.h"

#include <CLI/CLI.hpp>

#include <csignal>
#include <format>
#include <iostream>

namespace {

constexpr double kLargest = std::numeric_limits<double>::max();

/// Unlike CLI::Range, it refuses NaN, and says in words what it wants.
CLI::Validator within(double least, double most, const std::string &wanted) {
  auto check = [=](const std::string &text) {
    char *end = nullptr;
    double number = std::strtod(text.c_str(), &end);
    bool fits = !text.empty() && *end == '\0' && number >= least && number <= most;
    return fits ? std::string() : std::format("must be {}, but is '{}'", wanted, text);
  };
  return {check, ""};
}

void addInputFlags(CLI::App &app, hp::TrainingOptions &options) {
  app.add_option("plan", options.plan, "The plan that hp-opt wrote")->required()->type_name("FILE");
  app.add_option("--weights", options.weights,
                 "A safetensors file, or a folder from hp-export or --save")
      ->required()
      ->type_name("PATH");
  app.add_option("--data", options.data, "A safetensors file with one tensor for each input")
      ->required()
      ->type_name("FILE");
  app.add_option("--steps", options.steps, "How many global batches to train on")
      ->required()
      ->check(within(1, 1e12, "from 1 to 10^12"));
  app.add_flag("--shuffle", options.shuffle, "Take the rows in a new order in each epoch");
  app.add_option("--seed", options.seed, "For dropout and shuffling")->capture_default_str();
}

void addOptimizerFlags(CLI::App &app, hp::TrainingOptions &options) {
  CLI::Validator notNegative = within(0, kLargest, "0 or more");
  hp::kernels::AdamWOptions &adam = options.optimizer;
  app.option_defaults()->group("AdamW");
  app.add_option("--lr", options.rate.peak, "The learning rate after the warm-up")
      ->check(notNegative)
      ->capture_default_str();
  app.add_option("--warmup", options.rate.warmup, "Steps over which the rate rises to --lr")
      ->check(notNegative)
      ->capture_default_str();
  static const std::map<std::string, hp::RateDecay> kDecays{{"constant", hp::RateDecay::Constant},
                                                            {"linear", hp::RateDecay::Linear},
                                                            {"cosine", hp::RateDecay::Cosine}};
  app.add_option_function<std::string>(
         "--lr-schedule", [&](const std::string &name) { options.rate.decay = kDecays.at(name); },
         "How the rate falls to 0 after the warm-up")
      ->check(CLI::IsMember(kDecays))
      ->default_str("constant");
  app.add_option_function<std::pair<double, double>>(
         "--betas", [&](const auto &betas) { std::tie(adam.beta1, adam.beta2) = betas; },
         "The decay rates of the two moments")
      ->delimiter(',')
      ->check(within(0, std::nextafter(1.0, 0.0), "at least 0 and below 1"))
      ->type_name("B1,B2")
      ->default_str(std::format("{},{}", adam.beta1, adam.beta2));
  app.add_option("--eps", adam.epsilon, "Added to the denominator")
      ->check(notNegative)
      ->capture_default_str();
  app.add_option("--weight-decay", adam.weightDecay, "Decoupled weight decay")
      ->check(notNegative)
      ->capture_default_str();
  app.add_option("--no-decay", options.noDecay,
                 "No weight decay for parameters such as '*.bias'; repeatable")
      ->allow_extra_args(false)
      ->type_name("GLOB");
  app.add_option("--clip", options.clip, "Scale the gradients down to this global norm")
      ->check(within(std::numeric_limits<double>::min(), kLargest, "above 0"));
}

void addOutputFlags(CLI::App &app, hp::TrainingOptions &options) {
  app.option_defaults()->group("Outputs");
  app.add_option("--metrics", options.metrics, "Write a line of JSON for each step")
      ->type_name("FILE");
  app.add_option("--dump-grads", options.dumpGrads, "Write the first step's unclipped gradients")
      ->type_name("FILE");
  app.add_option("--save", options.save, "Write the final weights, with the config and tokenizer")
      ->type_name("DIR");
  app.add_option("--trace", options.trace, "Write a Perfetto trace of all ranks' last steps")
      ->type_name("FILE");
}

void addProcessFlags(CLI::App &app, hp::TrainingOptions &options) {
  app.option_defaults()->group("Ranks");
  app.add_option_function<double>(
         "--timeout",
         [&](double seconds) { options.timeout = std::chrono::duration<double>(seconds); },
         "How long a rank waits for another")
      ->check(within(1e-3, 1e6, "from 0.001 to 1000000 seconds"))
      ->type_name("SECONDS")
      ->default_str(std::format("{}", options.timeout.count()));
  app.add_option("--threads", options.threads,
                 "Threads per rank; by default, its share of the cores")
      ->check(within(1, 4096, "from 1 to 4096"));
  app.add_flag("--deterministic", options.deterministic,
               "On GPUs, use only kernels that give the same bits in every run");
  app.add_flag("--poison", options.poison,
               "Debug a plan: fill its working memory with NaN before each step");
}

void run(int argc, char **argv) {
  CLI::App app("Trains a model by running its plan. Starts all ranks on this machine; under "
               "torchrun --no-python or srun, it is one rank.",
               "hp-run");
  app.footer("Example: hp-run model.plan --weights gpt2 --data text.safetensors --steps 100 "
             "--lr 1e-4 --save tuned");
  app.set_version_flag("--version", std::format("hp-run {}", hp::kVersion));
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  hp::TrainingOptions options;
  addInputFlags(app, options);
  addOptimizerFlags(app, options);
  addOutputFlags(app, options);
  addProcessFlags(app, options);
  app.get_option("--no-decay")->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success &request) {
    app.exit(request);
    return;
  } catch (const CLI::ParseError &mistake) {
    throw std::invalid_argument(std::format("{}; see hp-run --help", mistake.what()));
  }
  hp::runTraining(options);
}

} // namespace

int main(int argc, char **argv) {
  // A closed pipe or socket then becomes an error with a message.
  std::signal(SIGPIPE, SIG_IGN);
  try {
    run(argc, argv);
    return 0;
  } catch (const std::exception &failure) {
    std::cerr << "hp-run: error: " << failure.what() << '\n';
    return 1;
  }
}
