// Python's builtins, as far as the rules use them. export/translating.py calls these by name.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace tvmx {

using Int = int64_t;
using Str = std::string;
template <typename Item>
using List = std::vector<Item>;
using ValueError = std::invalid_argument;

template <typename Item>
List<Item> operator+(List<Item> first, const List<Item>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

namespace py {

// Numbers

inline Int int_(const Str& text) { return std::strtoll(text.c_str(), nullptr, 10); }
inline Int int_(Int number) { return number; }
inline Int int_(double number) { return number; }
inline Int min_(Int a, Int b) { return std::min(a, b); }
inline Int max_(Int a, Int b) { return std::max(a, b); }

inline Int floor_divide(Int a, Int b) {
  if (!b) throw ValueError("division by zero");
  return a / b - (a % b && (a < 0) != (b < 0));
}

template <typename Value>
bool bool_(const Value& value) {
  if constexpr (std::is_arithmetic_v<Value>) {
    return value;
  } else {
    return !value.empty();
  }
}

// Lists

template <typename Items>
Int len_(const Items& items) { return items.size(); }

template <typename Items>
auto& at(Items& items, Int index) { return items.at(index < 0 ? index + len_(items) : index); }

template <typename Item>
Item at(List<Item>&& items, Int index) { return at(items, index); }

template <typename Items>
Items slice(const Items& items, Int start, Int stop) {
  auto place = [&](Int n) { return std::clamp<Int>(n < 0 ? n + len_(items) : n, 0, len_(items)); };
  return {items.begin() + place(start), items.begin() + std::max(place(start), place(stop))};
}

template <typename Item, typename... Rest>
List<Item> list_of(const Item& first, const Rest&... rest) { return {first, rest...}; }

template <typename Item>
List<Item> list_(const List<Item>& items) { return items; }

template <typename Item>
void append(List<Item>& items, const Item& item) { items.push_back(item); }

template <typename Item>
bool is_in(const Item& item, const List<Item>& items) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

template <typename Item>
Int index(const List<Item>& items, const Item& item) {
  if (!is_in(item, items)) throw ValueError("an item is not in its list");
  return std::find(items.begin(), items.end(), item) - items.begin();
}

template <typename Item, typename Test, typename Make>
auto collect(const List<Item>& items, Test test, Make make) {
  List<decltype(make(items[0]))> made;
  for (const Item& item : items) {
    if (test(item)) made.push_back(make(item));
  }
  return made;
}

inline List<Int> range_(Int count) {
  List<Int> numbers;
  for (Int n = 0; n < count; ++n) numbers.push_back(n);
  return numbers;
}

template <typename... Items>
List<std::tuple<Items...>> zip_(const List<Items>&... lists) {
  List<std::tuple<Items...>> rows;
  for (size_t n = 0; n < std::min({lists.size()...}); ++n) rows.emplace_back(lists[n]...);
  return rows;
}

template <typename Item>
auto enumerate_(const List<Item>& items) { return zip_(range_(len_(items)), items); }

template <typename Item>
List<Item> set_(List<Item> items) {
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
  return items;
}

inline Int min_(const List<Int>& numbers) { return at(set_(numbers), 0); }
inline Int max_(const List<Int>& numbers) { return at(set_(numbers), -1); }

// Text

template <typename... Parts>
Str str_(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

inline Str repr_(const Str& text) { return "'" + text + "'"; }

inline bool isdecimal(const Str& text) {
  return !text.empty() && text.find_first_not_of("0123456789") == text.npos;
}

inline Str join(const Str& separator, const List<Str>& parts) {
  Str text;
  for (size_t n = 0; n < parts.size(); ++n) text += n ? separator + parts[n] : parts[n];
  return text;
}

inline List<Str> split(const Str& text, const Str& separator) {
  List<Str> parts;
  for (size_t start = 0, end = 0; end != text.npos; start = end + separator.size()) {
    end = text.find(separator, start);
    parts.push_back(text.substr(start, end - start));
  }
  return parts;
}

inline Str replace(const Str& text, const Str& old, const Str& with) {
  return join(with, split(text, old));
}

}  // namespace py
}  // namespace tvmx
