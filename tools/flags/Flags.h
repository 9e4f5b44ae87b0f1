// Parses the tools' command lines. It forgives what can mean only one thing, and otherwise
// suggests the nearest name:
//
//   --Micro_Batches " 4"   is  --microbatches 4       --schedule "ZB H1"  is  --schedule zb-h1
//   --mesh dp=2, tp=2      is  --mesh dp=2,tp=2       --mesch             did you mean '--mesh'?
//
// What a value may be is read from the type that --help shows, so the two cannot disagree:
//
//   cpu|cuda, or CLI::IsMember's {cpu,cuda}    one of these names
//   FILE, DIR, PATH, GLOB or TEXT              taken exactly as it is
//   a type with a comma, such as B1,B2         a list, whose items lose the spaces around them
//   any other                                  loses the spaces around it
//
// It is all in the header, because CLI11 takes long to compile and each main includes it anyway.

#pragma once

#include "ir/Spelling.h"

#include <CLI/CLI.hpp>

#include <cmath>
#include <format>
#include <optional>

namespace hp::flags {

inline constexpr std::string_view kSpaces = " \t\r\n";

/// Other libraries' names for our choices, by their essence.
inline constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {
    {"bfloat16", "bf16"}, {"torch.bfloat16", "bf16"}, {"fp32", "f32"},
    {"float", "f32"},     {"float32", "f32"},         {"torch.float32", "f32"}};

inline std::string nameOf(const CLI::Option &option) {
  return option.get_lnames().empty() ? "-" + option.get_snames().front()
                                     : "--" + option.get_lnames().front();
}

inline std::string trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kSpaces) + 1));
}

/// Trimmed, and with the empty ones.
inline std::vector<std::string> itemsOf(const std::string &list, char separator) {
  std::vector<std::string> items;
  std::istringstream stream(list + separator);
  for (std::string item; std::getline(stream, item, separator);)
    items.push_back(trimmed(item));
  return items;
}

/// Empty unless the type is a choice among names. Capitals mark a placeholder, as in N|auto.
inline std::vector<std::string> choicesOf(const std::string &type) {
  if (size_t brace = type.find('{'); brace != std::string::npos && type.ends_with('}'))
    return itemsOf(type.substr(brace + 1, type.size() - brace - 2), ',');
  if (type.find('|') == std::string::npos ||
      std::ranges::any_of(type, [](unsigned char letter) { return std::isupper(letter) != 0; }))
    return {};
  return itemsOf(type, '|');
}

inline bool isTakenExactly(std::string_view type) {
  return std::ranges::any_of(std::array{"FILE", "DIR", "PATH", "GLOB", "TEXT"},
                             [&](const char *name) { return type.starts_with(name); });
}

inline bool isList(const std::string &type) {
  return !isTakenExactly(type) && type.find(',') != std::string::npos;
}

inline std::string choose(const std::string &flag, const std::vector<std::string> &choices,
                          const std::string &value) {
  std::string wanted = essenceOf(value), listed;
  for (const auto &[theirs, ours] : kSynonyms)
    if (wanted == theirs)
      wanted = ours;
  for (const std::string &choice : choices) {
    if (essenceOf(choice) == wanted)
      return choice;
    const char *joint = &choice == &choices.back() ? " or " : ", ";
    listed += std::format("{}'{}'", listed.empty() ? "" : joint, choice);
  }
  throw std::invalid_argument(
      std::format("{} is {}, not '{}'{}", flag, listed, value, didYouMean(value, choices)));
}

inline std::string respellValue(const CLI::Option &option, const std::string &value) {
  const std::string type = option.get_type_name();
  if (std::vector<std::string> choices = choicesOf(type); !choices.empty())
    return choose(nameOf(option), choices, value);
  if (!isList(type))
    return isTakenExactly(type) ? value : trimmed(value);
  std::string list;
  for (const std::string &item : itemsOf(value, ','))
    list += item + ',';
  list.pop_back();
  return list;
}

/// The bytes in "5GB", "1.5 gib", "64M" or "4096".
inline int64_t parseSize(const std::string &flag, const std::string &text) {
  const std::vector<std::string> units{"B", "kB", "KiB", "MB", "MiB", "GB", "GiB", "TB", "TiB"};
  constexpr std::array kBytes{1.0, 1e3, 0x1p10, 1e6, 0x1p20, 1e9, 0x1p30, 1e12, 0x1p40};
  char *rest = nullptr;
  const double number = std::strtod(text.c_str(), &rest);
  const std::string typed = essenceOf(rest);
  const auto unit = std::ranges::find(units, typed.ends_with('b') ? typed : typed + 'b', essenceOf);
  const double bytes = unit == units.end() ? 0 : number * kBytes.at(unit - units.begin());
  if (!(bytes >= 1 && bytes <= 1e18))
    throw std::invalid_argument(
        std::format("{}: must be a size such as 5GB or 500MiB, but is '{}'{}", flag, text,
                    unit == units.end() ? didYouMean(typed, units) : ""));
  return std::llround(bytes);
}

/// A word such as "--mesh" or "--mesh=dp=2".
struct Word {
  explicit Word(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
    name = text.substr(0, text.find_first_of("= \t\r\n"));
    text.remove_prefix(std::min(text.find_first_not_of(kSpaces, name.size()), text.size()));
    if (!text.empty())
      value = text.substr(text.starts_with('=') ? 1 : 0);
  }

  /// Null if it names no flag of `app`.
  const CLI::Option *optionIn(const CLI::App &app) const {
    if (!name.starts_with('-'))
      return nullptr;
    auto isSpelt = [&](const std::string &known) { return essenceOf(known) == essenceOf(name); };
    for (const CLI::Option *option : app.get_options())
      if (std::ranges::any_of(option->get_lnames(), isSpelt) ||
          std::ranges::any_of(option->get_snames(), isSpelt))
        return option;
    return nullptr;
  }

  std::string name;
  std::optional<std::string> value;
};

[[noreturn]] inline void refuseFlag(const CLI::App &app, const std::string &name) {
  std::vector<std::string> known;
  for (const CLI::Option *option : app.get_options())
    for (const std::string &each : option->get_lnames())
      known.push_back("--" + each);
  const std::string hint = didYouMean(name, known);
  throw std::invalid_argument(std::format(
      "there is no flag {}{}", name, hint.empty() ? "; see " + app.get_name() + " --help" : hint));
}

/// As `app.parse`, but also throws std::invalid_argument, with a whole message.
inline void parse(CLI::App &app, int argc, char **argv) {
  const std::vector<std::string> given(argv + 1, argv + argc);
  std::vector<std::string> words;
  auto next = given.begin();
  while (next != given.end() && *next != "--") {
    const std::string &text = *next++;
    Word word(text);
    const CLI::Option *option = word.optionIn(app);
    if (!option && text.starts_with("--"))
      refuseFlag(app, word.name);
    if (!option) {
      words.push_back(text);
    } else if (option->get_items_expected_max() == 0) {
      words.push_back(nameOf(*option) + (word.value ? "=" + *word.value : ""));
    } else {
      words.push_back(nameOf(*option));
      if (!word.value && next == given.end())
        break;
      std::string value = word.value ? *word.value : *next++;
      // The shell divides a list at each space.
      while (isList(option->get_type_name()) && next != given.end() && !next->starts_with('-') &&
             (value.ends_with(',') || next->starts_with(',')))
        value += *next++;
      words.push_back(respellValue(*option, value));
    }
  }
  words.insert(words.end(), next, given.end());
  // CLI11 takes them from the back.
  std::ranges::reverse(words);
  app.parse(std::move(words));
}

} // namespace hp::flags
