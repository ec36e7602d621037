// Reads the PTX that nvcc wrote. A kernel is decoded when it is first asked for, with its calls inlined.
#pragma once
#include <memory>
#include <string_view>

#include "transfers.h"

struct Instruction {
  enum Kind { kPlain, kJump, kCollective, kBarrier } kind = kPlain;
  Action action;
  int predicate = -1, label = 0;
  bool is_negated = false;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<size_t> labels;
  int registers = 0;
  std::map<Bits, int> numbers;          // the register that holds each
  std::map<std::string, int> specials;  // such as %tid.x
  std::vector<std::pair<size_t, size_t>> parameters;  // offsets and sizes
  size_t parameter_bytes = 0, shared_bytes = 0, local_bytes = 0;
  size_t most_threads = 1024, most_dynamic_bytes = 0;
  int dynamic_register = -1;  // where dynamic shared memory starts
};

class Tokens {
 public:
  explicit Tokens(std::string_view text) {
    auto is_word = [](char c) { return std::isalnum(c) || std::strchr("_%$.", c); };
    for (size_t at = 0, end; at < text.size() && text[at]; at = end) {
      end = at + 1;
      if (text.substr(at, 2) == "//" || text.substr(at, 7) == ".pragma") {
        end = text.find(text[at] == '/' ? '\n' : ';', at);
      } else if (text.substr(at, 2) == "/*") {
        end = text.find("*/", at) + 2;
      } else if (!std::isspace(text[at])) {
        // Directives may be written with no space between them.
        while (is_word(text[at]) && (text.substr(end, 2) == "::" ? ++end : is_word(text[end])) && !(text[at] == '.' && text[end] == '.')) end++;
        words_.emplace_back(text.substr(at, end - at));
      }
    }
  }
  size_t at = 0;
  bool are_left() const { return at < words_.size(); }
  const std::string& peek(int ahead = 0) const { return words_.at(at + ahead); }
  const std::string& next() { return words_.at(at++); }
  bool take(const char* word) { return peek() == word && ++at; }

 private:
  std::vector<std::string> words_;
};

inline Type type_called(const std::string& name) {
  if (name == "pred") return {'p', 1};
  if (name == "tf32") return {'t', 32};
  if (name == "bf16" || name == "bf16x2") return {'h', 16, name == "bf16" ? 1 : 2};
  if (name == "f16x2") return {'f', 16, 2};
  bool is_sized = name.size() > 1 && std::strchr("busf", name[0]) && name.find_first_not_of("0123456789", 1) == name.npos;
  return is_sized ? Type{name[0], std::stoi(name.substr(1))} : Type{};
}

inline Bits literal(Tokens& tokens) {
  bool is_negative = tokens.take("-");
  const std::string& word = tokens.next();
  bool is_float = word.size() > 2 && word[0] == '0' && std::strchr("fFdD", word[1]);
  Bits value = is_float ? std::stoull(word.substr(2), nullptr, 16) : std::stoull(word, nullptr, 0);
  return is_negative ? -value : value;
}

struct Declaration {
  std::string name;
  Type type;
  size_t alignment = 1, size = 0;

  // From the token after the state space.
  explicit Declaration(Tokens& tokens) {
    while (tokens.peek()[0] == '.') {
      const std::string& word = tokens.next();
      if (word == ".align") alignment = literal(tokens);
      else if (Type found = type_called(word.substr(1)); found.kind) type = found;
    }
    name = tokens.next(), size = type.bits / 8, alignment = std::max(alignment, size);
    if (tokens.take("[")) size *= tokens.peek() == "]" ? 0 : literal(tokens), tokens.next();
  }
  size_t placed_after(size_t& end) const {
    size_t start = (end + alignment - 1) / alignment * alignment;
    end = start + size;
    return start;
  }
};

struct Variable {
  Space space;
  Bits address;
};

struct Module {
  Tokens tokens;
  std::map<std::string, size_t> functions;  // where each definition starts
  std::map<std::string, Variable> globals;
  std::map<std::string, Declaration> shared;
  std::map<std::string, std::unique_ptr<Kernel>> kernels;

  Module(std::string_view text, DeviceMemory& memory, int device) : tokens(text) {
    while (tokens.are_left()) {
      std::string word = tokens.next();
      if (word == ".entry" || word == ".func") list_function();
      if (word == ".global" || word == ".const") define_global(memory, device);
      if (word == ".shared") {
        Declaration declared(tokens);
        shared.emplace(declared.name, declared);
      }
    }
  }

 private:
  void list_function() {
    size_t start = tokens.at;
    if (tokens.take("(")) while (tokens.next() != ")") {}
    std::string name = tokens.next();
    while (tokens.peek() != "{" && tokens.peek() != ";") tokens.next();
    if (tokens.next() == ";") return;
    functions[name] = start;
    for (int depth = 1; depth;) depth += (tokens.peek() == "{") - (tokens.peek() == "}"), tokens.next();
  }

  void define_global(DeviceMemory& memory, int device) {
    Declaration declared(tokens);
    Bits address = memory.allocate(declared.size, device);
    globals[declared.name] = {Space::kGlobal, address};
    uint8_t* place = memory.at(address, declared.size);
    std::memset(place, 0, declared.size);
    while (!tokens.take(";")) {
      if (std::strchr("={},", tokens.peek()[0])) { tokens.next(); continue; }
      Bits value = literal(tokens);
      std::memcpy(place, &value, declared.type.bits / 8), place += declared.type.bits / 8;
    }
  }
};

class Decoder {
 public:
  Decoder(Module& module, Kernel& kernel) : module_(module), tokens_(module.tokens), kernel_(kernel) {}

  void decode() {
    tokens_.at = module_.functions.at(kernel_.name) + 1;
    Scope scope;
    for (Declaration& x : parameter_list()) {
      size_t start = x.placed_after(kernel_.parameter_bytes);
      kernel_.parameters.push_back({start, x.size});
      scope.variables[x.name] = {Space::kParameter, start};
    }
    body(scope);
    kernel_.shared_bytes = (kernel_.shared_bytes + 15) / 16 * 16;
    kernel_.local_bytes = (kernel_.local_bytes + 15) / 16 * 16;
  }

 private:
  struct Scope {
    std::map<std::string, int> registers;
    std::map<std::string, Variable> variables;
  };
  struct Function {
    std::vector<Scope> scopes;
    std::map<std::string, int> labels;
  };
  Module& module_;
  Tokens& tokens_;
  Kernel& kernel_;
  Function* function_ = nullptr;
  std::map<std::string, Variable> shared_;

  std::vector<Declaration> parameter_list() {
    std::vector<Declaration> list;
    if (tokens_.take("("))
      while (!tokens_.take(")")) tokens_.take(","), list.emplace_back(tokens_);
    return list;
  }

  int label(const std::string& name) {
    auto [found, is_new] = function_->labels.emplace(name, kernel_.labels.size());
    if (is_new) kernel_.labels.push_back(0);
    return found->second;
  }

  int number(Bits value) {
    auto [found, is_new] = kernel_.numbers.emplace(value, kernel_.registers);
    return kernel_.registers += is_new, found->second;
  }

  void body(const Scope& parameters) {
    Function function{{parameters}, {}}, *caller = function_;
    function_ = &function;
    while (tokens_.peek() != "{")
      if (tokens_.next() == ".maxntid") kernel_.most_threads = literal(tokens_);
    do {
      if (tokens_.take("{")) function.scopes.emplace_back();
      else if (tokens_.take("}")) function.scopes.pop_back();
      else if (tokens_.take(";")) continue;
      else if (tokens_.peek()[0] == '.') declare(function.scopes.back());
      else if (tokens_.peek(1) != ":") instruction();
      else { int n = label(tokens_.next()); kernel_.labels[n] = kernel_.code.size(), tokens_.next(); }
    } while (function.scopes.size() > 1);
    int end = label("the end");
    kernel_.labels[end] = kernel_.code.size(), function_ = caller;
  }

  void declare(Scope& scope) {
    std::string space = tokens_.next();
    if (space != ".reg") {
      Declaration x(tokens_);
      bool is_shared = space == ".shared";
      scope.variables[x.name] = {is_shared ? Space::kShared : Space::kLocal,
                                 x.placed_after(is_shared ? kernel_.shared_bytes : kernel_.local_bytes)};
      return;
    }
    do {
      std::string name = Declaration(tokens_).name;
      if (!tokens_.take("<")) { scope.registers[name] = kernel_.registers++; continue; }
      for (Bits n = 0, count = literal(tokens_); n < count; n++) scope.registers[name + std::to_string(n)] = kernel_.registers++;
      tokens_.next();
    } while (tokens_.take(","));
  }

  const Variable* variable(const std::string& name) {
    for (auto scope = function_->scopes.rbegin(); scope != function_->scopes.rend(); ++scope)
      if (scope->variables.count(name)) return &scope->variables[name];
    if (module_.shared.count(name) && !shared_.count(name))
      shared_[name] = {Space::kShared, module_.shared.at(name).placed_after(kernel_.shared_bytes)};
    return shared_.count(name) ? &shared_[name] : module_.globals.count(name) ? &module_.globals[name] : nullptr;
  }

  int value(Operand& operand) {
    if (tokens_.peek() == "-" || std::isdigit(tokens_.peek()[0])) return number(literal(tokens_));
    const std::string& name = tokens_.next();
    for (auto scope = function_->scopes.rbegin(); scope != function_->scopes.rend(); ++scope)
      if (auto found = scope->registers.find(name); found != scope->registers.end()) return found->second;
    if (name == "_") return kernel_.registers++;
    if (module_.shared.count(name) && !module_.shared.at(name).size)
      return kernel_.dynamic_register < 0 ? kernel_.dynamic_register = kernel_.registers++ : kernel_.dynamic_register;
    if (const Variable* found = variable(name)) return operand.space = found->space, number(found->address);
    auto [found, is_new] = kernel_.specials.emplace(name, kernel_.registers);
    return kernel_.registers += is_new, found->second;
  }

  Operand operand() {
    Operand x;
    x.is_negated = tokens_.take("!");
    bool is_list = tokens_.take("{"), is_address = tokens_.take("[");
    do x.registers.push_back(value(x));
    while (tokens_.take(is_list ? "," : "|"));
    if (tokens_.take("+")) x.offset = literal(tokens_);
    if (is_list || is_address) tokens_.next();
    return x;
  }

  void instruction() {
    Instruction decoded;
    if (tokens_.take("@")) {
      Operand guard = operand();
      decoded.predicate = guard.registers[0], decoded.is_negated = guard.is_negated;
    }
    Statement s;
    std::istringstream parts(s.text = tokens_.next());
    std::getline(parts, s.name, '.');
    for (std::string part; std::getline(parts, part, '.');)
      if (Type type = type_called(part); type.kind) s.types.push_back(type);
      else s.modifiers.push_back(part);
    if (s.name == "call" && decoded.predicate < 0) return call();
    if (s.name == "bra" || s.name == "ret") {
      decoded.kind = Instruction::kJump, decoded.label = label(s.name == "bra" ? tokens_.next() : "the end");
      return kernel_.code.push_back(decoded);
    }
    while (tokens_.peek() != ";") tokens_.take(","), s.operands.push_back(operand());
    bool is_barrier = s.name == "bar" || s.name == "barrier";
    if (is_barrier && !s.has("sync")) s.refuse();
    decoded.action = is_barrier ? [](Warp&, Mask) {} : action_of(s);
    decoded.kind = is_barrier && !s.has("warp") ? Instruction::kBarrier
                 : is_collective(s) ? Instruction::kCollective : Instruction::kPlain;
    kernel_.code.push_back(decoded);
  }

  // The callee's result and parameters become other names for the caller's.
  void call() {
    std::vector<Variable> passed;
    std::string callee;
    while (!tokens_.take(";")) {
      const std::string& word = tokens_.next();
      if (const Variable* found = variable(word)) passed.push_back(*found);
      else if (!std::strchr("(),", word[0])) callee = word;
    }
    if (!module_.functions.count(callee)) fail(kInvalidPtx, "the stand-in lacks the function ", callee);
    size_t after = tokens_.at;
    tokens_.at = module_.functions[callee];
    std::vector<Declaration> declared = parameter_list();
    tokens_.next();
    for (Declaration& x : parameter_list()) declared.push_back(x);
    Scope scope;
    for (size_t n = 0; n < declared.size(); n++) scope.variables[declared[n].name] = passed.at(n);
    body(scope);
    tokens_.at = after;
  }
};
