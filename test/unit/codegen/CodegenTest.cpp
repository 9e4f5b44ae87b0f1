// Compares generated code with a plain reading of its description: indexing, tails, reductions and
// aliasing. The formulas themselves are compared with ATen elsewhere.

#include "test/unit/codegen/Machines.h"

#include "passes/fusion/codegen/Backend.h"
#include "passes/fusion/codegen/Link.h"
#include "passes/fusion/codegen/Nests.h"

#include "llvm/AsmParser/Parser.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/SourceMgr.h"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <random>

#include <unistd.h>

namespace hp::fusion {
namespace {

using Kind = Node::Kind;
using Numbers = std::vector<int64_t>;
using testing::HasSubstr;
using testing::Not;

mlir::MLIRContext *testContext() {
  static mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.loadDialect<HPDialect>();
  return &context;
}
mlir::Type f32() { return mlir::Float32Type::get(testContext()); }
mlir::Type bf16() { return mlir::BFloat16Type::get(testContext()); }

/// Writes a kernel node by node.
struct Sketch {
  explicit Sketch(std::vector<mlir::Type> operands) : kernel{std::move(operands), {}} {}

  void loops(Numbers sizes) { kernel.nests.push_back({std::move(sizes), {}}); }
  unsigned add(Node node) {
    kernel.nests.back().nodes.push_back(std::move(node));
    return kernel.nests.back().nodes.size() - 1;
  }
  unsigned load(unsigned operand, Numbers strides, int64_t offset = 0) {
    return add({Kind::Load, kernel.operands[operand], {}, operand, offset, std::move(strides)});
  }
  void store(unsigned value, unsigned operand, Numbers strides, int64_t offset = 0) {
    add({Kind::Store, kernel.operands[operand], {value}, operand, offset, std::move(strides)});
  }
  unsigned reduce(Kind kind, unsigned value) { return add({kind, f32(), {value}}); }
  unsigned apply(const char *target, std::vector<unsigned> inputs, mlir::Type type = f32()) {
    Formula formula = floatFormula(target, testContext());
    formula.inputs.assign(inputs.size(), type);
    formula.result = formula.promoted = type;
    return add(
        {.kind = Kind::Apply, .type = type, .inputs = std::move(inputs), .formula = formula});
  }

  Kernel kernel;
};

Kernel broadcasts(int64_t rows, int64_t length, mlir::Type type) {
  Sketch sketch({type, type, type, type});
  sketch.loops({rows, length});
  unsigned product =
      sketch.apply("aten.mul.Tensor", {sketch.load(0, {length, 1}), sketch.load(1, {0, 1})}, type);
  sketch.store(sketch.apply("aten.add.Tensor", {product, sketch.load(2, {1, 0})}, type), 3,
               {length, 1});
  return sketch.kernel;
}

/// Also yields each row's sum, times the second operand.
Kernel softmax(int64_t rows, int64_t length) {
  Sketch sketch({f32(), f32(), f32(), f32()});
  sketch.loops({rows, length});
  unsigned x = sketch.load(0, {length, 1});
  unsigned power = sketch.apply(
      "aten.exp.default", {sketch.apply("aten.sub.Tensor", {x, sketch.reduce(Kind::Max, x)})});
  unsigned sum = sketch.reduce(Kind::Sum, power);
  unsigned total = sketch.apply("aten.mul.Tensor", {sum, sketch.load(1, {1, 0})});
  sketch.store(sketch.apply("aten.div.Tensor", {power, sum}), 2, {length, 1});
  sketch.store(total, 3, {1, 0});
  return sketch.kernel;
}

/// From tokens by heads to heads by tokens, with the halves of each head exchanged and scaled.
Kernel rotary(int64_t tokens, int64_t heads, int64_t half, mlir::Type type) {
  Sketch sketch({type, type, type});
  for (int64_t offset : {int64_t{0}, half}) {
    sketch.loops({heads, tokens, half});
    unsigned x = sketch.load(0, {2 * half, 2 * half * heads, 1}, half - offset);
    unsigned y =
        sketch.apply("aten.mul.Tensor", {x, sketch.load(1, {0, 2 * half, 1}, offset)}, type);
    sketch.store(y, 2, {2 * half * tokens, 2 * half, 1}, offset);
  }
  return sketch.kernel;
}

/// Nests of different sizes: a transposition, a fill with gaps, a strided copy, and a scalar's sum.
Kernel assortment() {
  Sketch sketch({f32(), f32(), f32(), f32()});
  sketch.loops({5, 19});
  sketch.store(sketch.load(0, {1, 5}, 1), 1, {40, 2});
  sketch.loops({5, 12});
  sketch.store(sketch.add({.kind = Kind::Constant, .type = f32(), .number = 2.5}), 1, {40, 2}, 1);
  sketch.loops({3, 1100});
  sketch.store(sketch.load(0, {1000, 3}, 7), 2, {1101, 1});
  sketch.loops({4, 21});
  sketch.store(sketch.reduce(Kind::Sum, sketch.load(0, {2, 0})), 3, {1, 0});
  return sketch.kernel;
}

int64_t positionAt(const Node &node, const Nest &nest, int64_t point) {
  int64_t position = node.offset;
  for (size_t dimension = nest.sizes.size(); dimension-- > 0; point /= nest.sizes[dimension])
    position += point % nest.sizes[dimension] * node.strides[dimension];
  return position;
}

double applied(llvm::StringRef name, double left, double right) {
  if (name == "aten.exp.default")
    return std::exp(left);
  if (name == "aten.div.Tensor")
    return left / right;
  if (name == "aten.mul.Tensor")
    return left * right;
  return name == "aten.sub.Tensor" ? left - right : left + right;
}

using Tensors = std::vector<std::vector<double>>;

void interpretRow(const Nest &nest, int64_t row, Tensors &tensors) {
  int64_t length = nest.sizes.back();
  Tensors values;
  for (const Node &node : nest.nodes) {
    std::vector<double> result(length, node.number);
    if (isReduction(node)) {
      double total = node.kind == Kind::Sum ? 0 : -INFINITY;
      for (double term : values[node.inputs[0]])
        total = node.kind == Kind::Sum || std::isnan(term) ? total + term : std::max(total, term);
      result.assign(length, total);
    }
    for (int64_t column = 0; column < length; ++column) {
      int64_t point = row * length + column;
      if (node.kind == Kind::Load)
        result[column] = tensors[node.operand][positionAt(node, nest, point)];
      else if (node.kind == Kind::Store)
        tensors[node.operand][positionAt(node, nest, point)] = values[node.inputs[0]][column];
      else if (node.kind == Kind::Apply)
        result[column] = applied(node.formula->name, values[node.inputs.front()][column],
                                 values[node.inputs.back()][column]);
    }
    values.push_back(std::move(result));
  }
}

/// Small integers, whose products bfloat16 holds exactly. Each tensor ends `slack` elements after
/// the last that the kernel uses.
Tensors randomTensors(const Kernel &kernel, int64_t slack) {
  Tensors tensors(kernel.operands.size());
  std::mt19937 random(1);
  for (const Nest &nest : kernel.nests)
    for (const Node &node : llvm::make_filter_range(nest.nodes, isAccess))
      while (std::ssize(tensors[node.operand]) <=
             positionAt(node, nest, rowsOf(nest) * nest.sizes.back() - 1) + slack)
        tensors[node.operand].push_back(double(random() % 17) - 8);
  return tensors;
}

struct Buffer {
  Buffer(mlir::Type type, const std::vector<double> &numbers)
      : type(type), width(type.getIntOrFloatBitWidth() / 8),
        memory(guardedMemory(numbers.size() * width)) {
    for (auto [position, number] : llvm::enumerate(numbers)) {
      int64_t bits = type.isInteger() ? int64_t(number)
                                      : std::bit_cast<uint32_t>(float(number)) >> (32 - 8 * width);
      std::memcpy(memory.get() + position * width, &bits, width);
    }
  }

  double at(size_t position) const {
    int64_t bits = 0;
    std::memcpy(&bits, memory.get() + position * width, width);
    return type.isInteger() ? double(bits)
                            : std::bit_cast<float>(uint32_t(bits << (32 - 8 * width)));
  }

  mlir::Type type;
  size_t width;
  std::shared_ptr<char> memory;
};

/// Operand `i` lies in the memory of operand `homes[i]`; by default in its own.
void compare(const Kernel &kernel, const Run &run, Tensors tensors, const Numbers &homes = {}) {
  ASSERT_TRUE(run);
  std::vector<Buffer> buffers;
  std::vector<void *> pointers;
  for (size_t operand = 0; operand < tensors.size(); ++operand) {
    size_t home = homes.empty() ? operand : homes[operand];
    tensors[operand] = tensors[home];
    buffers.push_back(home < operand ? buffers[home]
                                     : Buffer(kernel.operands[home], tensors[home]));
    pointers.push_back(buffers.back().memory.get());
  }
  run(pointers);
  for (const Nest &nest : kernel.nests)
    for (int64_t row = 0; row < rowsOf(nest); ++row)
      interpretRow(nest, row, tensors);
  for (size_t operand = 0; operand < tensors.size(); ++operand) {
    if (llvm::count(homes, int64_t(operand)) > 1)
      continue;
    for (auto [position, expected] : llvm::enumerate(tensors[operand]))
      ASSERT_THAT(
          buffers[operand].at(position),
          testing::NanSensitiveDoubleNear(expected, std::fmax(2e-5 * std::abs(expected), 0)))
          << "operand " << operand << ", element " << position;
  }
}

class Generated : public testing::TestWithParam<Target> {
protected:
  void SetUp() override {
    if (!__builtin_cpu_supports("x86-64-v3"))
      GTEST_SKIP() << "the processor lacks x86-64-v3";
  }

  static fusion::Run build(const Kernel &kernel) {
    return GetParam() == Target::Cpu ? onCpu(kernel) : onEmulatedGpu(kernel);
  }

  /// Without slack, reading too far faults. With it, the pointers lose their alignment.
  static void check(const Kernel &kernel, const Numbers &homes = {}) {
    fusion::Run run = build(kernel);
    for (int64_t slack : {0, 1})
      compare(kernel, run, randomTensors(kernel, slack), homes);
  }
};

TEST_P(Generated, BroadcastsAlongRowsOfAnyLength) {
  for (int64_t length : {1, 3, 8, 17, 30, 1024, 1029, 2072}) {
    SCOPED_TRACE(length);
    check(broadcasts(3, length, f32()));
    check(broadcasts(3, length, bf16()), {0, 1, 2, 0});
  }
}

TEST_P(Generated, ReducesRowsOfAnyLengthInPlace) {
  for (int64_t length : {1, 2, 7, 13, 24, 64, 129, 512, 1100, 17000}) {
    SCOPED_TRACE(length);
    check(softmax(length < 100 ? 37 : 2, length), {0, 1, 0, 1});
  }
}

TEST_P(Generated, KeepsNanAndInfinityInTheirRows) {
  for (int64_t length : {21, 600}) {
    Kernel kernel = softmax(4, length);
    Tensors tensors = randomTensors(kernel, 0);
    tensors[0][0] = tensors[0][2 * length - 1] = NAN;
    tensors[0][2 * length + 3] = -INFINITY;
    compare(kernel, build(kernel), tensors);
  }
}

TEST_P(Generated, WritesTheHalvesOfAConcatenation) {
  check(rotary(5, 3, 16, bf16()));
  check(rotary(7, 2, 6, f32()));
}

TEST_P(Generated, RunsNestsOfDifferentSizesAndStrides) { check(assortment()); }

INSTANTIATE_TEST_SUITE_P(Targets, Generated, testing::Values(Target::Cpu, Target::Cuda),
                         [](const auto &info) { return info.index ? "EmulatedGpu" : "Cpu"; });

std::string codeOf(const Kernel &kernel, Target target) {
  return llvm::cantFail(compileKernels(kernel, target)).front().code;
}

TEST(Codegen, HasNoKernelForOtherTypes) {
  EXPECT_EQ(codeOf(broadcasts(2, 8, mlir::Float64Type::get(testContext())), Target::Cpu), "");
}

TEST(Codegen, RefusesCodeThatCallsALibrary) {
  llvm::LLVMContext context;
  llvm::SMDiagnostic error;
  std::unique_ptr<llvm::Module> module = llvm::parseAssemblyString(
      "define float @f(float %x) nounwind { %y = call float @llvm.sin.f32(float %x) ret float %y }",
      error, context);
  ASSERT_TRUE(module);
  EXPECT_FALSE(
      linkAlone(llvm::cantFail(llvm::cantFail(Backend::create(Target::Cpu)).emit(*module))));
}

TEST(Ptx, MovesSixteenBytesAtOnceAndRoundsEachOperation) {
  EXPECT_THAT(codeOf(rotary(4096, 32, 64, bf16()), Target::Cuda),
              testing::AllOf(HasSubstr("ld.global.v4.b32"), HasSubstr("st.global.v4.b32"),
                             HasSubstr("cvt.rn.bf16")));
  EXPECT_THAT(
      codeOf(broadcasts(8, 64, f32()), Target::Cuda),
      testing::AllOf(HasSubstr("mul.rn.f32"), HasSubstr("add.rn.f32"), Not(HasSubstr("fma"))));
}

TEST(Ptx, Assembles) {
  if (std::string_view(HP_PTXAS).empty())
    GTEST_SKIP() << "ptxas was not found";
  std::string path = testing::TempDir() + "kernel-" + std::to_string(getpid());
  std::string command = HP_PTXAS " -arch=sm_90 -Werror " + path + ".ptx -o " + path + ".cubin";
  for (const Kernel &kernel : {rotary(4096, 32, 64, bf16()), softmax(9, 24), softmax(1 << 20, 4096),
                               broadcasts(1 << 20, 14336, bf16()), assortment()}) {
    std::ofstream(path + ".ptx") << codeOf(kernel, Target::Cuda);
    EXPECT_EQ(std::system(command.c_str()), 0);
  }
  for (const char *suffix : {".ptx", ".cubin"})
    std::remove((path + suffix).c_str());
}

} // namespace
} // namespace hp::fusion
