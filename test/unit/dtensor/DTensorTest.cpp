#include "test/unit/dtensor/Ranks.h"

#include <c10/core/GradMode.h>

namespace hp::dtensor {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

const Mesh kSquare{{{"dp", 2}, {"tp", 2}}};
const Placement kSum = Placement::partial(), kColumns = Placement::shard(1);

at::Tensor filled(const Shape &shape, const c10::Scalar &value) {
  return counting(shape).fill_(value);
}

TEST(Placements, BecomeLayoutsAndBack) {
  Placement fused = Placement::shard(1, {{8, 4}, {2, 0}});
  for (const auto &[placements, text] : std::vector<std::pair<Placements, std::string>>{
           {{kRows, kColumns}, "[dp(2) * 3 of 5, tp(2) * 5]"},
           {{kRows, kRows}, "[dp(2) * tp(2) * 2 of 5, 10]"},
           {{Placement::partial(Reduction::Max), fused}, "[5, tp(2) * 4 + 2], max [dp(2)]"}}) {
    Layout layout = layoutOf(placements, kSquare, {5, 10});
    EXPECT_EQ(layout.str(), text);
    EXPECT_EQ(placementsOf(layout, kSquare), placements);
  }
  EXPECT_EQ(describe({Placement::partial(Reduction::Average), fused}, kSquare),
            "(dp: partial(avg), tp: shard(1: 8 by 4 + 2 whole))");
}

TEST(Placements, RefuseWhatDoesNotFit) {
  auto refusal = [](const Placements &placements) {
    return messageOf([&] { layoutOf(placements, kSquare, {4}); });
  };
  EXPECT_THAT(refusal({kRows}), HasSubstr("dp=2,tp=2 needs 2 placements"));
  EXPECT_THAT(refusal({kRows, kColumns}), HasSubstr("shard(1) names no dimension"));
  EXPECT_THAT(refusal({kSum, Placement::partial(Reduction::Min)}), HasSubstr("same reduction"));
  EXPECT_THAT(refusal({kWhole, Placement::shard(0, {{3, 1}})}), HasSubstr("must cover"));
  EXPECT_THAT(messageOf([] { placementsOf(Layout({}, {{"tp", 4}}), kSquare); }),
              HasSubstr("needs the axis tp=4"));
}

TEST(Launch, ReportsARanksFailureAndABadMesh) {
  auto failOnRank1 = [](const DeviceMesh &mesh) {
    if (mesh.rank() == 1)
      throw Error("no luck");
  };
  EXPECT_EQ(messageOf([&] { onMesh({{{"dp", 2}}}, failOnRank1); }), "rank 1: no luck");
  EXPECT_THAT(messageOf([&] { onMesh({{{"dp", 2}, {"dp", 1}}}, failOnRank1); }),
              HasSubstr("'dp' is used twice"));
}

TEST(DeviceMesh, HasSubMeshesAndFlattens) {
  onMesh({{{"dp", 2}, {"cp", 2}, {"tp", 2}, {"mb", 3}}}, [](const DeviceMesh &mesh) {
    int64_t rank = mesh.rank(), dp = rank / 4, tp = rank % 2, row = rank & 2;
    EXPECT_EQ(mesh.str(), "dp=2,cp=2,tp=2");
    EXPECT_EQ(mesh.coordinate("dp"), dp);
    EXPECT_THAT(mesh["tp"].ranks(), ElementsAre(rank - tp, rank - tp + 1));
    EXPECT_THAT(mesh.subMesh({"tp", "dp"}).ranks(), ElementsAre(row, row + 4, row + 1, row + 5));
    EXPECT_EQ(mesh.subMesh({"dp", "tp"})["tp"], mesh["tp"]);

    DeviceMesh flat = mesh.flatten({"tp", "dp"}, "both");
    EXPECT_EQ(flat.str(), "cp=2,both=4");
    EXPECT_EQ(flat.coordinate("both"), 2 * tp + dp);
    EXPECT_EQ(mesh.flatten("all").coordinate("all"), rank);
    EXPECT_EQ(&flat["both"].group(), &mesh.subMesh({"tp", "dp"}).group());
    DTensor own = DTensor::fromLocal(filled({1}, rank), flat["both"], {kRows});
    EXPECT_THAT(own.fullTensor(), holds(at::tensor({0.F, 4.F, 1.F, 5.F}).add(row)));

    // A group that only its own members ever ask for.
    if (dp == 1) {
      DTensor terms =
          DTensor::fromLocal(filled({}, rank), mesh.subMesh({"cp", "tp"}), {kSum, kSum});
      EXPECT_EQ(terms.fullTensor().item<float>(), 4 + 5 + 6 + 7);
    }

    EXPECT_EQ(messageOf([&] { mesh["pp"]; }), "the mesh dp=2,cp=2,tp=2 has no axis 'pp'");
    EXPECT_THAT(messageOf([&] { mesh.subMesh({"dp", "dp"}); }), HasSubstr("'dp' twice"));
    EXPECT_THAT(messageOf([&] { mesh.flatten({"dp", "cp"}, "tp"); }), HasSubstr("'tp' twice"));
    EXPECT_THAT(messageOf([&] { mesh.flatten("mb"); }), HasSubstr("micro-batches"));
  });
}

TEST(DeviceMesh, BroadcastsAlongOneAxisFromAChosenMember) {
  onMesh({{{"dp", 2}, {"tp", 3}}}, [](const DeviceMesh &mesh) {
    at::Tensor base = counting({2, 4}).add(100 * mesh.rank()), expected = base.clone();
    expected.slice(1, 0, 4, 2).add_(100 * (2 - mesh.coordinate("tp")));
    mesh.broadcast(base.slice(1, 0, 4, 2), "tp", 2);
    EXPECT_THAT(base, holds(expected));
    at::Tensor rank = filled({}, mesh.rank());
    mesh.broadcast(rank, "dp");
    EXPECT_EQ(rank.item<int64_t>(), mesh.coordinate("tp"));
    EXPECT_THAT(messageOf([&] { mesh.broadcast(rank, "tp", 3); }), HasSubstr("member 3"));
  });
}

TEST(FromLocal, SharesTheTensorAndKnowsBothShapes) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    at::Tensor local = counting({2, 3});
    DTensor tensor = DTensor::fromLocal(local, mesh, {kRows, Placement::shard(-1)});
    EXPECT_THAT(tensor.shape(), ElementsAre(4, 6));
    EXPECT_THAT(tensor.localShape(), ElementsAre(2, 3));
    EXPECT_THAT(tensor.placements(), ElementsAre(kRows, kColumns));
    EXPECT_EQ(tensor.mesh(), mesh);
    EXPECT_EQ(tensor.toLocal().data_ptr(), local.data_ptr());
    EXPECT_THAT(tensor.fullTensor(), holds(local.repeat({2, 2})));
    tensor.requires_grad_();
    EXPECT_FALSE(local.requires_grad());

    // One row over four ranks.
    at::Tensor row = counting({mesh.rank() == 0 ? 1 : 0, 3});
    EXPECT_THAT(DTensor::fromLocal(row, mesh, {kRows, kRows}, {1, 3}).fullTensor(),
                holds(counting({1, 3})));
  });
}

TEST(FromLocal, EveryRankNamesEachKindOfMismatch) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    // Rank 3 shares no axis with rank 0.
    auto refusal = [&](const at::Tensor &odd, const Placements &oddPlacements = {kRows, kWhole}) {
      bool isOdd = mesh.rank() == 3;
      return messageOf([&] {
        DTensor::fromLocal(isOdd ? odd : counting({2, 3}), mesh,
                           isOdd ? oddPlacements : Placements{kRows, kWhole});
      });
    };
    auto differs = [](const std::string &fact, const std::string &usual, const std::string &odd) {
      return "\n  " + fact + ": " + usual + " on ranks 0, 1, 2; " + odd + " on rank 3";
    };
    std::string heading =
        "fromLocal needs these to be the same on all ranks of the mesh dp=2,tp=2:";
    EXPECT_EQ(refusal(counting({2, 3}, c10::kDouble)),
              heading + differs("dtype", "float32", "float64"));
    EXPECT_EQ(refusal(counting({2, 3}).requires_grad_()),
              heading + differs("requires_grad", "false", "true"));
    EXPECT_EQ(refusal(counting({1, 3})), heading + differs("shape", "[2, 3]", "[1, 3]"));
    EXPECT_EQ(refusal(counting({3, 2}).t()), heading + differs("strides", "[3, 1]", "[1, 2]"));
    EXPECT_EQ(refusal(counting({})),
              heading + differs("shape", "[2, 3]", "[]") + differs("strides", "[3, 1]", "[]"));
    EXPECT_EQ(refusal(counting({2, 3}), {kRows}),
              heading + differs("placements", "(dp: shard(0), tp: replicate)", "(dp: shard(0))"));
    EXPECT_THAT(refusal({}), HasSubstr(differs("dtype", "float32", "undefined")));
    EXPECT_EQ(refusal(counting({2, 3})), "(accepted)");
  });
}

TEST(FromLocal, AGlobalShapeFreesShapesAndStridesButNothingElse) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    at::Tensor own = counting({mesh.coordinate("dp") == 0 ? 3 : 2, 3});
    auto refusal = [&](const at::Tensor &odd, const Shape &oddShape = {5, 3}) {
      bool isOdd = mesh.rank() == 2;
      return messageOf([&] {
        DTensor::fromLocal(isOdd ? odd : own, mesh, {kRows, kWhole},
                           isOdd ? oddShape : Shape{5, 3});
      });
    };
    EXPECT_EQ(refusal(counting({3, 2}).t()), "(accepted)");
    EXPECT_THAT(refusal(own.to(c10::kLong)),
                HasSubstr("dtype: float32 on ranks 0, 1, 3; int64 on rank 2"));
    EXPECT_THAT(refusal(own.clone().requires_grad_()),
                HasSubstr("requires_grad: false on ranks 0, 1, 3; true on rank 2"));
    EXPECT_THAT(refusal(own, {4, 3}),
                HasSubstr("global shape: [5, 3] on ranks 0, 1, 3; [4, 3] on rank 2"));
    EXPECT_EQ(refusal(counting({3, 3})),
              "fromLocal needs the parts of a tensor of shape [5, 3] under (dp: shard(0), tp: "
              "replicate):\n  on rank 2, the shape is [3, 3] instead of [2, 3]");
    EXPECT_THAT(
        messageOf([&] { DTensor::fromLocal(own, mesh, {kRows, kWhole}, {9, 3}, Check::Off); }),
        HasSubstr("instead of"));
  });
}

TEST(FromLocal, TheCheckBroadcastsAlongReplicatedAxes) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    auto ofRank = [](int64_t rank) { return counting({3, 2}).add(10 * rank).t(); };
    auto after = [&](const Placements &placements, Check check) {
      at::Tensor local = ofRank(mesh.rank()).requires_grad_();
      EXPECT_EQ(DTensor::fromLocal(local, mesh, placements, check).toLocal().data_ptr(),
                local.data_ptr());
      return local;
    };
    EXPECT_THAT(after({kRows, kWhole}, Check::On), holds(ofRank(2 * mesh.coordinate("dp"))));
    EXPECT_THAT(after({kWhole, kSum}, Check::On), holds(ofRank(mesh.coordinate("tp"))));
    EXPECT_THAT(after({kWhole, kWhole}, Check::On), holds(ofRank(0)));
    EXPECT_THAT(after({kWhole, kWhole}, Check::Off), holds(ofRank(mesh.rank())));
    at::Tensor repeated = filled({1}, 5 + mesh.rank()).expand({3});
    EXPECT_THAT(DTensor::fromLocal(repeated, mesh, {kWhole, kWhole}).toLocal(),
                holds(filled({3}, 5)));
  });
}

TEST(Distribute, MakesALeafFromTheFirstRanksTensor) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    at::Tensor whole = counting({5}).mul(1 + mesh.rank()).requires_grad_();
    DTensor tensor = DTensor::distribute(whole, mesh, {kRows, kRows});
    EXPECT_THAT(tensor.toLocal(),
                holds(counting({5}).slice(0, 2 * mesh.rank(), 2 * mesh.rank() + 2)));
    EXPECT_TRUE(tensor.is_leaf() && tensor.requires_grad());
    DTensor::distribute(whole, mesh, {kWhole, kWhole}, Check::Off).zero_();
    EXPECT_THAT(whole, holds(counting({5}).mul(1 + mesh.rank())));
    EXPECT_THAT(messageOf([&] {
                  DTensor::distribute(counting({4 + mesh.coordinate("tp")}), mesh, {kRows, kRows});
                }),
                HasSubstr("shape: [4] on ranks 0, 2; [5] on ranks 1, 3"));
    EXPECT_THAT(messageOf([&] { DTensor::distribute(whole, mesh, Layout(Shape{4})); }),
                HasSubstr("has the shape [4]"));
    EXPECT_THAT(messageOf([&] { tensor.redistribute(Layout(Shape{4})); }),
                HasSubstr("has the shape [4]"));
  });
}

TEST(Redistribute, ReducesTermsOfMixedSign) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    float own = std::array{3.F, -7.F, 0.F, 2.F}[mesh.rank()];
    for (auto [reduction, result] : {std::pair{Reduction::Sum, -2.F},
                                     {Reduction::Average, -0.5F},
                                     {Reduction::Max, 3.F},
                                     {Reduction::Min, -7.F}}) {
      Placement term = Placement::partial(reduction);
      DTensor terms = DTensor::fromLocal(filled({3}, own), mesh, {term, term});
      EXPECT_THAT(terms.redistribute({term, kRows}).fullTensor(), holds(filled({3}, result)));
    }
  });
}

/// Values and gradients, against the whole tensor.
void checkRandomPairs(const DeviceMesh &mesh) {
  test::RandomPlacements random(3);
  const Coordinates &at = mesh.coordinates();
  for (int trial = 0; trial < 100; ++trial) {
    Shape shape = random.shape();
    Layout from = random.placement(shape, mesh.grid().axes);
    Layout to = random.placement(shape, mesh.grid().axes);
    SCOPED_TRACE(from.str() + " -> " + to.str());
    at::Tensor whole = counting(shape, c10::kDouble), upstream = whole.mul(-3);
    DTensor leaf = DTensor::distribute(whole, mesh, from, Check::Off).requires_grad_();
    DTensor moved = leaf.redistribute(to);
    EXPECT_THAT(moved.redistribute(Layout(to.dims(), {})).toLocal(), holds(partOf(whole, to, at)));
    EXPECT_THAT(moved.fullTensor(), holds(whole));
    EXPECT_TRUE(areEquivalent(layoutOf(moved.placements(), mesh.grid(), shape), to));
    moved.backward(
        DTensor::distribute(upstream, mesh, random.placement(shape, mesh.grid().axes), Check::Off));
    EXPECT_THAT(leaf.grad().value().toLocal(), holds(partOf(upstream, from, at)));
  }
}

TEST(Redistribute, RandomPairs) { onMesh({{{"dp", 2}, {"tp", 3}}}, checkRandomPairs); }

TEST(Redistribute, RandomPairsOnAFlattenedMesh) {
  onMesh({{{"dp", 2}, {"cp", 2}, {"tp", 2}}},
         [](const DeviceMesh &mesh) { checkRandomPairs(mesh.flatten({"tp", "dp"}, "both")); });
}

TEST(DTensor, Converts) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    DTensor halves = DTensor::fromLocal(filled({2}, 0.5), mesh, {kSum, kRows});
    EXPECT_THAT(halves.to(c10::kDouble).placements(), ElementsAre(kSum, kRows));
    EXPECT_THAT(halves.to(c10::kDouble).fullTensor(), holds(filled({4}, 1).to(c10::kDouble)));
    EXPECT_THAT(halves.to(c10::kLong).fullTensor(), holds(filled({4}, 1).to(c10::kLong)));
    DTensor elsewhere = halves.to(c10::kMeta);
    EXPECT_EQ(elsewhere.device(), c10::Device(c10::kMeta));
    EXPECT_EQ(elsewhere.str(), halves.str());
  });
}

TEST(DTensor, UpdatesALeafThatRequiresGradInPlace) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    for (const Placements &placements : std::vector<Placements>{
             {kRows, kWhole}, {kSum, kSum}, {kColumns, Placement::partial(Reduction::Average)}}) {
      DTensor leaf = DTensor::distribute(counting({3, 2}), mesh, placements).requires_grad_();
      void *memory = leaf.toLocal().data_ptr();
      EXPECT_THAT(leaf.fill_(7).fullTensor(), holds(filled({3, 2}, 7)));
      EXPECT_THAT(leaf.zero_().fullTensor(), holds(filled({3, 2}, 0)));
      at::Tensor source = counting({3, 2}, c10::kDouble).requires_grad_();
      leaf.copy_(DTensor::distribute(source, mesh, {kSum, kColumns}));
      EXPECT_THAT(leaf.fullTensor(), holds(counting({3, 2})));
      EXPECT_TRUE(leaf.is_leaf() && leaf.requires_grad());
      EXPECT_EQ(leaf.toLocal().data_ptr(), memory);
      EXPECT_THAT(messageOf([&] { leaf.copy_(DTensor::distribute(source, mesh["dp"], {kRows})); }),
                  HasSubstr("same shape and mesh"));
    }
  });
}

TEST(DTensor, Prints) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    std::ostringstream text;
    text << DTensor::distribute(counting({3}).add(40), mesh, {kRows, kWhole}).requires_grad_();
    if (mesh.rank() == 2) {
      EXPECT_THAT(text.str(),
                  AllOf(testing::StartsWith("DTensor float32 [3] (dp: shard(0), tp: replicate) on "
                                            "the mesh dp=2,tp=2, requires grad; rank 2 holds [1]:"),
                        HasSubstr("43"), testing::Not(HasSubstr("42"))));
    }
  });
}

TEST(Autograd, GradientsKeepShardsAndAreNeverPartial) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    at::Tensor whole = counting({3, 2});
    for (const auto &[given, expected] : std::vector<std::pair<Placements, Placements>>{
             {{kRows, kColumns}, {kRows, kColumns}},
             {{kWhole, kWhole}, {kWhole, kWhole}},
             {{kSum, kRows}, {kWhole, kRows}},
             {{kWhole, Placement::partial(Reduction::Average)}, {kWhole, kWhole}}}) {
      DTensor leaf = DTensor::distribute(whole, mesh, given).requires_grad_();
      EXPECT_FALSE(leaf.grad());
      for (int times : {1, 2}) {
        leaf.fullTensor().square().sum().backward();
        EXPECT_EQ(leaf.grad()->placements(), expected);
        EXPECT_THAT(leaf.grad()->fullTensor(), holds(whole.mul(2 * times)));
      }
      leaf.zeroGrad();
      EXPECT_THAT(leaf.grad()->fullTensor(), holds(filled({3, 2}, 0)));
    }
  });
}

TEST(Autograd, ALayerSplitBothWaysMatchesOneDevice) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    at::Tensor x = counting({5, 3}).sub(8).requires_grad_();
    at::Tensor w = counting({3, 3}).sub(4).requires_grad_();
    DTensor input = DTensor::distribute(x, mesh, {kRows, kWhole});
    DTensor weight = DTensor::distribute(w, mesh, {kRows, kColumns});
    at::Tensor expected = x.mm(w).square().sum();
    expected.backward();

    at::Tensor columns = weight.redistribute({kWhole, kColumns}).toLocal({kSum, kColumns});
    at::Tensor term = input.toLocal({kRows, kSum}).mm(columns).square().sum();
    DTensor loss = DTensor::fromLocal(term, mesh, {kSum, kSum});
    EXPECT_FALSE(loss.is_leaf());
    loss.backward();
    EXPECT_THAT(loss.fullTensor(), holds(expected));
    EXPECT_THAT(input.grad()->fullTensor(), holds(x.grad()));
    EXPECT_THAT(weight.grad()->fullTensor(), holds(w.grad()));

    weight.zeroGrad();
    weight.fullTensor({kSum, kWhole}).mul(1 + mesh.coordinate("dp")).sum().backward();
    EXPECT_THAT(weight.grad()->fullTensor(), holds(filled({3, 3}, 1 + 2)));
    EXPECT_THAT(messageOf([&] { input.toLocal({kWhole, kWhole}); }), HasSubstr("same shards"));
    EXPECT_THAT(messageOf([&] { input.fullTensor({kRows, kWhole}); }), HasSubstr("it is whole"));
  });
}

TEST(Autograd, EachTermGetsTheGradientThatItWouldOnOneDevice) {
  onMesh(kSquare, [](const DeviceMesh &mesh) {
    for (Reduction reduction :
         {Reduction::Sum, Reduction::Average, Reduction::Max, Reduction::Min}) {
      // A row for each rank. The second column has ties.
      at::Tensor all =
          at::tensor({1.F, 5.F, -2.F, 5.F, 4.F, 0.F, 3.F, 0.F}).view({4, 2}).requires_grad_();
      std::array reduced{all.sum(0), all.mean(0), all.amax(0), all.amin(0)};
      reduced.at(static_cast<size_t>(reduction)).dot(counting({2})).backward();

      at::Tensor own = all[mesh.rank()].detach().requires_grad_();
      Placement term = Placement::partial(reduction);
      DTensor terms = DTensor::fromLocal(own, mesh, {term, term});
      terms.fullTensor().dot(counting({2})).backward({}, /*retain_graph=*/true);
      EXPECT_THAT(own.grad(), holds(all.grad()[mesh.rank()])) << term;

      own.mutable_grad().reset();
      std::string refusal = messageOf([&] { terms.toLocal().sum().backward(); });
      if (reduction == Reduction::Sum || reduction == Reduction::Average)
        EXPECT_THAT(own.grad(), holds(filled({2}, 1)));
      else
        EXPECT_THAT(refusal, HasSubstr("redistribute before toLocal"));
    }
  });
}

TEST(Autograd, DifferentiatesTwice) {
  onMesh({{{"dp", 2}}}, [](const DeviceMesh &mesh) {
    DTensor leaf = DTensor::distribute(counting({3}), mesh, {kRows}).requires_grad_();
    leaf.fullTensor().pow(3).sum().backward({}, true, /*create_graph=*/true);
    at::Tensor slope = leaf.grad()->fullTensor().sum();
    leaf.toLocal().mutable_grad().reset();
    slope.backward();
    EXPECT_THAT(leaf.grad()->fullTensor(), holds(counting({3}).mul(6)));
  });
}

TEST(Autograd, DetachingAndOverwritingCutTheGraph) {
  onMesh({{{"dp", 2}}}, [](const DeviceMesh &mesh) {
    DTensor leaf = DTensor::fromLocal(counting({2}).requires_grad_(), mesh, {kRows});
    DTensor ones = DTensor::distribute(filled({4}, 1), mesh, {kWhole});
    DTensor whole = leaf.to(c10::kDouble).redistribute({kWhole}), alias = whole;
    EXPECT_TRUE(leaf.is_leaf() && !whole.is_leaf() && !whole.grad());
    EXPECT_FALSE(whole.detach().requires_grad());
    EXPECT_EQ(whole.detach().toLocal().data_ptr(), whole.toLocal().data_ptr());
    EXPECT_THAT(messageOf([&] { whole.requires_grad_(false); }), HasSubstr("not a leaf"));
    EXPECT_THAT(messageOf([&] { whole.backward(); }), HasSubstr("not a scalar"));
    EXPECT_THAT(messageOf([&] { ones.backward(ones); }), HasSubstr("does not require grad"));
    EXPECT_THAT(messageOf([&] { ones.to(c10::kLong).requires_grad_(); }),
                HasSubstr("not floating-point"));

    whole.backward(ones, /*retainGraph=*/true);
    whole.fill_(3).backward(ones);
    EXPECT_THAT(leaf.grad()->fullTensor(), holds(filled({4}, 1)));
    whole.detach_();
    EXPECT_TRUE(alias.is_leaf() && !alias.requires_grad());
    c10::NoGradGuard noGradients;
    EXPECT_FALSE(leaf.redistribute({kWhole}).requires_grad());
  });
}

} // namespace
} // namespace hp::dtensor
