// Fused groups, with kernels that are assembled by hand. Where a kernel computes something else
// than its ATen form, the result shows which of the two ran.

#include "runtime/code/PtxKernel.h"
#include "runtime/device/Device.h"
#include "runtime/executor/Executor.h"
#include "runtime/executor/Values.h"
#include "test/unit/runtime/PlanBuilder.h"

#include <ATen/ops/arange.h>

#include <dlfcn.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <format>

namespace hp {

// The linker sends the runtime's calls of these three here.
decltype(::mprotect) realProtect asm("__real_mprotect"), ownProtect asm("__wrap_mprotect");
decltype(::dlopen) realOpen asm("__real_dlopen"), ownOpen asm("__wrap_dlopen");
decltype(::dlsym) realFind asm("__real_dlsym"), ownFind asm("__wrap_dlsym");

namespace {

using testing::AllOf;
using testing::HasSubstr;

bool forbidsCode = false;

/// Takes PTX that mentions no "nonsense". A module is its text, and a function is its name.
struct {
  bool hasContext = true;
  std::string text, name, launch;
} fakeDriver;

int fakeErrorString(int, const char **text) {
  *text = "a PTX JIT compilation failed";
  return 0;
}
int fakeContext(void **context) {
  *context = fakeDriver.hasContext ? &fakeDriver : nullptr;
  return 0;
}
int fakeLoad(void **module, const char *image, unsigned count, const int *options, void **values) {
  *module = &(fakeDriver.text = image);
  if (fakeDriver.text.find("nonsense") == std::string::npos)
    return 0;
  if (count == 2 && options[0] == 5 && options[1] == 6)
    std::strncpy(static_cast<char *>(values[0]), "line 2", reinterpret_cast<size_t>(values[1]));
  return 218;
}
int fakeFunction(void **function, void *module, const char *name) {
  *function = &(fakeDriver.name = name);
  return module == &fakeDriver.text ? 0 : 1;
}
int fakeLaunch(const std::string *name, unsigned gridX, unsigned gridY, unsigned gridZ,
               unsigned blockX, unsigned blockY, unsigned blockZ, unsigned sharedBytes,
               const char *stream, const char ***parameters, void **extra) {
  fakeDriver.launch =
      std::format("{}<<<{} {} {}, {} {} {}, {}, {}>>>({}, {})", *name, gridX, gridY, gridZ, blockX,
                  blockY, blockZ, sharedBytes, stream, *parameters[0], *parameters[1]);
  return extra ? 1 : 0;
}

} // namespace

int ownProtect(void *start, size_t bytes, int rights) noexcept {
  if (!forbidsCode || (rights & PROT_EXEC) == 0)
    return realProtect(start, bytes, rights);
  errno = EACCES;
  return -1;
}

void *ownOpen(const char *name, int flags) noexcept {
  return name && name == std::string_view("libcuda.so.1") ? &fakeDriver : realOpen(name, flags);
}

void *ownFind(void *library, const char *name) noexcept {
  const std::map<std::string_view, void *> functions{
      {"cuGetErrorString", reinterpret_cast<void *>(fakeErrorString)},
      {"cuCtxGetCurrent", reinterpret_cast<void *>(fakeContext)},
      {"cuModuleLoadDataEx", reinterpret_cast<void *>(fakeLoad)},
      {"cuModuleGetFunction", reinterpret_cast<void *>(fakeFunction)},
      {"cuLaunchKernel", reinterpret_cast<void *>(fakeLaunch)}};
  return library == &fakeDriver ? functions.at(name) : realFind(library, name);
}

namespace {

std::vector<uint8_t> codeOf(std::string_view text) { return {text.begin(), text.end()}; }

TEST(PtxKernel, GoesThroughTheDriver) {
  plan::KernelT table;
  table.name = "scale";
  table.code = codeOf(".entry scale()");
  table.blocks = 7;
  table.threads = 64;
  std::string x = "x", y = "y", stream = "stream";
  PtxKernel(table).launch(std::array<void *, 2>{x.data(), y.data()}, stream.data());
  EXPECT_EQ(fakeDriver.text, ".entry scale()");
  EXPECT_EQ(fakeDriver.launch, "scale<<<7 1 1, 64 1 1, 0, stream>>>(x, y)");

  table.code = codeOf("nonsense");
  EXPECT_EQ(refusalOf([&] { PtxKernel{table}; }),
            "CUDA's driver refuses the PTX of 'scale' (a PTX JIT compilation failed: line 2)");
  fakeDriver.hasContext = false;
  EXPECT_THAT(refusalOf([&] { PtxKernel{table}; }), HasSubstr("does not belong to CUDA's driver"));
}

/// The opcodes of addss, mulss and maxss.
enum class Sse : uint8_t { Add = 0x58, Multiply = 0x59, Maximum = 0x5F };

/// A group of two operands, whose ATen form is `target`.
struct GroupPlan : PlanBuilder {
  explicit GroupPlan(Sse instruction, const std::string &target = "aten.add.Tensor",
                     const Shape &shape = {3, 4}, const Mesh &mesh = {{{"dp", 1}}})
      : PlanBuilder(mesh), shape(shape), a(value(shape)), b(value(shape)), result(value(shape)) {
    root.kernels.push_back(std::make_unique<plan::KernelT>());
    kernel().name = "by_hand";
    kernel().entry = 1;
    kernel().work_items = shape[0] * shape[1];
    kernel().features = {"sse2"};
    const auto opcode = static_cast<uint8_t>(instruction);
    // clang-format off
    kernel().code = {0xCC,                            // int3
                     0x48, 0x8B, 0x07,                // mov rax, [rdi]
                     0x48, 0x8B, 0x4F, 0x08,          // mov rcx, [rdi + 8]
                     0x48, 0x8B, 0x7F, 0x10,          // mov rdi, [rdi + 16]
                     0xF3, 0x0F, 0x10, 0x04, 0xB0,    // next: movss xmm0, [rax + 4 rsi]
                     0xF3, 0x0F, opcode, 0x04, 0xB1,  // ...ss xmm0, [rcx + 4 rsi]
                     0xF3, 0x0F, 0x11, 0x04, 0xB7,    // movss [rdi + 4 rsi], xmm0
                     0x48, 0xFF, 0xC6,                // inc rsi
                     0x48, 0x39, 0xD6,                // cmp rsi, rdx
                     0x7C, 0xE9,                      // jl next
                     0xC3};                           // ret
    // clang-format on
    for (int i = 0; i < 3; ++i)
      kernel().parameters.push_back(std::make_unique<plan::KernelParameterT>(
          plan::KernelParameterT{.shape = shape, .strides = {shape[1], 1}}));
    plan::FusedT table;
    table.kernels = {0};
    table.operands = {a, b};
    table.results = {result};
    add(std::move(table));
    inner(target, {tensor("self", a), tensor("other", b)}, result);
  }

  plan::KernelT &kernel() { return *root.kernels.front(); }
  plan::FusedT &group() { return *stage().functions[0]->instructions[0]->operation.AsFused(); }
  uint32_t innerValue(const Shape &sizes) {
    const uint32_t made = value(sizes);
    stage().values[made]->home.Set(plan::InGroupT());
    return made;
  }
  uint32_t inner(const std::string &target, const std::vector<plan::ArgumentT> &arguments,
                 uint32_t made) {
    group().calls.push_back(std::make_unique<plan::CallT>(callOf(target, arguments, {made})));
    return made;
  }

  Shape shape;
  uint32_t a, b, result;
};

template <typename Change>
std::string groupRefusalAfter(const Change &change) {
  GroupPlan built(Sse::Add);
  change(built);
  return refusalOf([&] { built.load(); });
}

TEST(Fused, TheLoaderNamesWhatIsWrong) {
  using Built = GroupPlan &;
  const std::pair<void (*)(Built), const char *> cases[] = {
      {[](Built) {}, "(accepted)"},
      {[](Built it) { it.kernel().name = "a b"; }, "a kernel has the name 'a b'"},
      {[](Built it) { it.kernel().entry = 36; }, "starts at byte 36 of 36"},
      {[](Built it) { it.kernel().work_items = -1; }, "has -1 work items"},
      {[](Built it) { it.kernel().parameters[1]->strides = {1}; }, "2 dimensions and 1 strides"},
      {[](Built it) { it.kernel().parameters[1]->shape[0] = -3; }, "a dimension of -3"},
      {[](Built it) { it.kernel().parameters.pop_back(); }, "takes 2 tensors, but gets 3"},
      {[](Built it) { it.root.target = plan::Target::Cuda; }, "has no entry of that name"},
      {[](Built it) {
         it.root.target = plan::Target::Cuda;
         it.kernel().code = codeOf(".entry by_hand()");
       },
       "launched as 0 blocks of 0 threads"},
      {[](Built it) { it.group().kernels = {1}; }, "refers to kernel 1"},
      {[](Built it) { it.group().operands[0] = 99; }, "refers to value 99"},
      {[](Built it) { it.group().operands[0] = it.b; }, "neither takes nor has made"},
      {[](Built it) { it.group().results[0] = it.b; }, "lists value 2 twice"},
      {[](Built it) { it.group().calls.clear(); }, "do not make its results"},
      {[](Built it) { it.group().calls[0]->results[0] = 99; }, "refers to value 99"},
      {[](Built it) { it.group().calls[0]->results[0] = 1; }, "may not write value 1"},
      {[](Built it) { it.group().calls[0]->target = "aten.add_.Tensor"; }, "writes to an operand"},
      {[](Built it) { it.stage().loss = it.innerValue({}); }, "used outside its fused group"},
  };
  for (const auto &[change, flaw] : cases)
    EXPECT_THAT(groupRefusalAfter(change), HasSubstr(flaw));
}

#ifdef __x86_64__

struct GroupRun : InputSource {
  explicit GroupRun(const GroupPlan &built, KernelUse use = KernelUse::Run)
      : built(built), plan(built.load()), executor(plan, dtensor::DeviceMesh(plan.mesh()), use) {
    const at::Tensor count = at::arange(built.shape[0] * built.shape[1]).view(built.shape);
    a = count.sin();
    b = count.cos();
  }

  void read(size_t, int64_t, const Placement &, const Coordinates &, void *) const override {}

  at::Tensor step() {
    executor.values()[built.a].copy_(a);
    executor.values()[built.b].copy_(b);
    executor.step(*this, {});
    return executor.values()[built.result];
  }
  std::string refusal() {
    return refusalOf([&] { step(); });
  }

  const GroupPlan &built;
  LoadedPlan plan;
  Executor executor;
  at::Tensor a, b;
};

TEST(Fused, ThreadsComputeEachItemOnce) {
  GroupPlan built(Sse::Multiply, "aten.add.Tensor", {301, 333});
  built.homeOf(built.result).offset = built.homeOf(built.a).offset;
  GroupRun run(built);
  EXPECT_TRUE(run.step().equal(run.a.mul(run.b)));
  EXPECT_EQ(run.executor.kernelReport().fallbacks, 0);
}

TEST(Fused, BothFormsFollowAFrame) {
  GroupPlan built(Sse::Add, "aten.add.Tensor", {4, 4}, {{{"dp", 1}, {"mb", 2}}});
  built.result = built.group().results[0] = built.inFrame(Placement(built.shape), 2);
  built.group().calls[0]->results[0] = static_cast<int32_t>(built.result);
  for (KernelUse use : {KernelUse::Run, KernelUse::Avoid}) {
    GroupRun run(built, use);
    run.step();
    for (uint64_t slot : built.stage().frames[0]->offsets)
      EXPECT_TRUE(tensorAt(run.executor.values().arenaAt(slot), c10::kCPU, c10::kFloat, built.shape)
                      .equal(run.a.add(run.b)));
  }
}

/// Why the ATen form ran.
std::string causeOfFallback(const GroupPlan &built, KernelUse use = KernelUse::Run) {
  GroupRun run(built, use);
  return run.step().equal(run.a.add(run.b)) ? run.executor.kernelReport().cause : "(it did not)";
}

TEST(Fused, TheAtenFormRunsWhereTheCodeCannot) {
  GroupPlan built(Sse::Multiply);
  EXPECT_EQ(causeOfFallback(built), "(it did not)");
  EXPECT_EQ(causeOfFallback(built, KernelUse::Avoid), "");
  forbidsCode = true;
  EXPECT_THAT(causeOfFallback(built), HasSubstr("gives no executable memory"));
  forbidsCode = false;
  built.kernel().features.emplace_back("avx4096");
  EXPECT_EQ(causeOfFallback(built), "this processor lacks avx4096");
  built.homeOf(built.b).order = {1, 0};
  EXPECT_THAT(causeOfFallback(built), HasSubstr("no kernel for their shapes and layouts"));
}

TEST(Fused, ARankTakesTheKernelThatFitsItsTensors) {
  GroupPlan built(Sse::Multiply), other(Sse::Maximum, "aten.add.Tensor", {2, 4});
  built.root.kernels.push_back(std::move(other.root.kernels[0]));
  built.group().kernels = {1, 0};
  GroupRun run(built);
  EXPECT_TRUE(run.step().equal(run.a.mul(run.b)));
}

TEST(Fused, TheAtenFormTakesViewsAndWritesOverAnOperand) {
  GroupPlan built(Sse::Add, "aten.add.Tensor", {4, 4});
  built.homeOf(built.result).offset = built.homeOf(built.a).offset;
  built.group().calls.clear();
  uint32_t x = built.inner("aten.t.default", {tensor("self", built.a)}, built.innerValue({4, 4}));
  x = built.inner("aten.view.default", {tensor("self", x), integers("size", {16})},
                  built.innerValue({16}));
  built.inner("aten.view.default", {tensor("self", x), integers("size", {4, 4})}, built.result);
  GroupRun run(built, KernelUse::Avoid);
  EXPECT_TRUE(run.step().equal(run.a.t()));
}

TEST(CheckKernels, PassesAKernelThatOverwritesItsOperand) {
  GroupPlan built(Sse::Add);
  built.homeOf(built.result).offset = built.homeOf(built.a).offset;
  GroupRun run(built, KernelUse::Check);
  run.a[0][1] = NAN;
  run.a[0][2] = -INFINITY;
  EXPECT_TRUE(run.step().allclose(run.a.add(run.b), 0, 0, /*equal_nan=*/true));
  EXPECT_EQ(run.executor.kernelReport().checks, 1);
}

TEST(CheckKernels, NamesTheKernelTheLineAndTheError) {
  GroupPlan built(Sse::Multiply);
  GroupRun run(built, KernelUse::Check);
  run.a.fill_(2);
  run.b.fill_(2)[1][2] = 3;
  EXPECT_THAT(run.refusal(),
              HasSubstr("model.py:7: block: the kernel 'by_hand' disagrees with its ATen form: in "
                        "result 0, float32 [3, 4], the element [1, 2] is 6 instead of 5, and 0 "
                        "more differ"));
}

TEST(CheckKernels, FindsOneSmallErrorAtAnyScaleAndBesideAMask) {
  GroupPlan built(Sse::Maximum);
  GroupRun run(built, KernelUse::Check);
  for (double scale : {1e-12, 1.0, 1e12}) {
    run.a.fill_(scale);
    run.b.zero_()[2][1] = 1e-3 * scale;
    EXPECT_THAT(run.refusal(), HasSubstr("the element [2, 1]")) << scale;
  }
  run.a.fill_(1)[0][0] = 1e38;
  run.b[2][1] = 1e-3;
  EXPECT_THAT(run.refusal(), HasSubstr("the element [2, 1]"));
}

TEST(CheckKernels, FindsALostNanAndAFalseInfinity) {
  GroupPlan built(Sse::Maximum, "aten.maximum.default");
  GroupRun run(built, KernelUse::Check);
  EXPECT_EQ(run.refusal(), "(accepted)");
  run.a[1][0] = NAN;
  EXPECT_THAT(run.refusal(), AllOf(HasSubstr("the element [1, 0]"), HasSubstr("nan, and 0 more")));

  GroupPlan wrong(Sse::Multiply);
  GroupRun overflowing(wrong, KernelUse::Check);
  overflowing.a.fill_(1e30);
  overflowing.b.fill_(1e30);
  EXPECT_THAT(overflowing.refusal(), HasSubstr("is inf instead of"));
}

TEST(CheckKernels, AllowsForCancellationButNoMore) {
  auto verdictOn = [](Sse instruction) {
    GroupPlan built(instruction);
    built.homeOf(built.result).offset = built.homeOf(built.a).offset;
    built.group().calls.clear();
    uint32_t x = built.inner("aten.add.Tensor", {tensor("self", built.a), real("other", 4000)},
                             built.innerValue(built.shape));
    x = built.inner("aten.add.Tensor", {tensor("self", x), tensor("other", built.b)},
                    built.innerValue(built.shape));
    built.inner("aten.sub.Tensor", {tensor("self", x), real("other", 4000)}, built.result);
    return GroupRun(built, KernelUse::Check).refusal();
  };
  EXPECT_EQ(verdictOn(Sse::Add), "(accepted)");
  EXPECT_THAT(verdictOn(Sse::Maximum), HasSubstr("disagrees with its ATen form"));
}

#endif

} // namespace
} // namespace hp
