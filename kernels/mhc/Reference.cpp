#include "kernels/mhc/Reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include <hwy/base.h>

namespace hp::kernels::mhc::reference {
namespace {

using Vector = std::vector<double>;
using Matrix = std::array<double, kStreams * kStreams>;

/// An array in float64, which is all zeros if it is absent.
template <typename T>
Vector read(const T *array, int64_t row, int64_t length) {
  Vector values(length);
  for (int64_t i = 0; array && i < length; ++i)
    values[i] = hwy::ConvertScalarTo<double>(array[row * length + i]);
  return values;
}

Vector read(const void *array, Dtype dtype, int64_t row, int64_t length) {
  if (dtype == Dtype::BFloat16)
    return read(static_cast<const hwy::bfloat16_t *>(array), row, length);
  if (dtype == Dtype::Float32)
    return read(static_cast<const float *>(array), row, length);
  return read(static_cast<const double *>(array), row, length);
}

template <typename T>
void write(std::span<const double> values, T *array, int64_t row = 0) {
  for (size_t i = 0; i < values.size(); ++i)
    array[row * values.size() + i] = hwy::ConvertScalarTo<T>(values[i]);
}

void write(const Vector &values, void *array, Dtype dtype, int64_t row) {
  if (dtype == Dtype::BFloat16)
    write(values, static_cast<hwy::bfloat16_t *>(array), row);
  else if (dtype == Dtype::Float32)
    write(values, static_cast<float *>(array), row);
  else
    write(values, static_cast<double *>(array), row);
}

double dot(const Vector &a, const double *b) {
  return std::inner_product(a.begin(), a.end(), b, 0.0);
}

double reciprocalRms(const Vector &values, double eps) {
  return 1 / std::sqrt(dot(values, values.data()) / double(values.size()) + eps);
}

/// The sum over i of weights[i] * streams[i].
Vector weightedSum(const Vector &weights, const Vector &streams) {
  Vector sum(streams.size() / kStreams);
  for (size_t k = 0; k < streams.size(); ++k)
    sum[k % sum.size()] += weights[k / sum.size()] * streams[k];
  return sum;
}

/// Returns the weights' gradient, and adds the streams' to `gradStreams`.
Vector weightedSumBackward(const Vector &grad, const Vector &weights, const Vector &streams,
                           Vector &gradStreams) {
  Vector gradWeights(kStreams);
  for (size_t k = 0; k < streams.size(); ++k) {
    gradWeights[k / grad.size()] += grad[k % grad.size()] * streams[k];
    gradStreams[k] += grad[k % grad.size()] * weights[k / grad.size()];
  }
  return gradWeights;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// For each element, the sum of its row or of its column.
Matrix lineSums(const Matrix &m, bool rows) {
  Matrix sums{};
  for (int i = 0; i < kStreams; ++i)
    for (int j = 0; j < kStreams; ++j)
      for (int k = 0; k < kStreams; ++k)
        sums[i * kStreams + j] += rows ? m[i * kStreams + k] : m[k * kStreams + j];
  return sums;
}

/// Sinkhorn's iteration on one token's logits, with every step kept for the backward.
class Sinkhorn {
public:
  Sinkhorn(const double *logits, double eps, int rounds) : eps(eps) {
    for (size_t k = 0; k < softmax.size(); ++k) {
      const double *row = logits + k / kStreams * kStreams;
      softmax[k] = std::exp(logits[k] - *std::max_element(row, row + kStreams));
    }
    Matrix sums = lineSums(softmax, /*rows=*/true), m;
    for (size_t k = 0; k < m.size(); ++k) {
      softmax[k] /= sums[k];
      m[k] = softmax[k] + eps;
    }
    steps.push_back(m);
    for (int step = 1; step < 2 * rounds; ++step) {
      sums = lineSums(m, dividesRows(step));
      for (size_t k = 0; k < m.size(); ++k)
        m[k] /= sums[k] + eps;
      steps.push_back(m);
    }
  }

  const Matrix &result() const { return steps.back(); }

  void backward(const Vector &gradResult, double *gradLogits) const {
    Matrix grad;
    std::ranges::copy(gradResult, grad.begin());
    for (size_t step = steps.size() - 1; step > 0; --step) {
      Matrix sums = lineSums(steps[step - 1], dividesRows(step));
      Matrix dots = lineDots(grad, steps[step], dividesRows(step));
      for (size_t k = 0; k < grad.size(); ++k)
        grad[k] = (grad[k] - dots[k]) / (sums[k] + eps);
    }
    Matrix dots = lineDots(grad, softmax, /*rows=*/true);
    for (size_t k = 0; k < grad.size(); ++k)
      gradLogits[k] = softmax[k] * (grad[k] - dots[k]);
  }

private:
  static bool dividesRows(size_t step) { return step % 2 == 0; }

  static Matrix lineDots(Matrix a, const Matrix &b, bool rows) {
    for (size_t k = 0; k < a.size(); ++k)
      a[k] *= b[k];
    return lineSums(a, rows);
  }

  double eps;
  Matrix softmax;
  std::vector<Matrix> steps;
};

/// The way from a token's streams to its coefficients and back. It sums the parameters' gradients.
template <typename Real>
class Mapper {
public:
  Mapper(const Mapping<const Real> &mapping, int64_t width, double eps, int rounds)
      : length(kStreams * width), eps(eps), rounds(rounds),
        phi(read(mapping.phi, 0, kLogits * length)), alpha(read(mapping.alpha, 0, kGroups)),
        bias(read(mapping.bias, 0, kLogits)), gradPhi(phi.size()), gradAlpha(kGroups),
        gradBias(kLogits) {}

  /// Writes the token's cache, and those of its coefficients that have a place. Returns `pre`.
  Vector forward(const Vector &streams, double normEps, const Coefficients<Real> &results,
                 const Cache<Real> &cache, int64_t token) const {
    Vector projection(kLogits), post(kStreams);
    for (int l = 0; l < kLogits; ++l)
      projection[l] = dot(streams, &phi[l * length]);
    double invRms = reciprocalRms(streams, normEps);
    write(projection, cache.projection, token);
    cache.invRms[token] = Real(invRms);

    Vector logits = logitsOf(projection, invRms), pre = preOf(logits);
    for (int i = 0; i < kStreams; ++i)
      post[i] = 2 * sigmoid(logits[kPostLogits + i]);
    if (results.pre)
      write(pre, results.pre, token);
    write(post, results.post, token);
    write(Sinkhorn(&logits[kMixLogits], eps, rounds).result(), results.mix, token);
    return pre;
  }

  Vector pre(const Cache<const Real> &cache, int64_t token) const {
    return preOf(logitsOf(read(cache.projection, token, kLogits), cache.invRms[token]));
  }

  /// Adds to `gradStreams`.
  void backward(const Vector &gradPre, const Coefficients<const Real> &grads, const Vector &streams,
                const Cache<const Real> &cache, int64_t token, Vector &gradStreams) {
    Vector projection = read(cache.projection, token, kLogits);
    double invRms = cache.invRms[token], gradInvRms = 0;
    Vector logits = logitsOf(projection, invRms), gradLogits(kLogits);
    Vector gradPost = read(grads.post, token, kStreams);
    auto slope = [&](int l) { return sigmoid(logits[l]) * sigmoid(-logits[l]); };
    for (int i = 0; i < kStreams; ++i) {
      gradLogits[i] = gradPre[i] * slope(i);
      gradLogits[kPostLogits + i] = 2 * gradPost[i] * slope(kPostLogits + i);
    }
    Sinkhorn(&logits[kMixLogits], eps, rounds)
        .backward(read(grads.mix, token, kStreams * kStreams), &gradLogits[kMixLogits]);

    for (int l = 0; l < kLogits; ++l) {
      gradBias[l] += gradLogits[l];
      gradAlpha[groupOf(l)] += gradLogits[l] * projection[l] * invRms;
      gradInvRms += gradLogits[l] * alpha[groupOf(l)] * projection[l];
      double gradProjection = gradLogits[l] * alpha[groupOf(l)] * invRms;
      for (int64_t k = 0; k < length; ++k) {
        gradPhi[l * length + k] += gradProjection * streams[k];
        gradStreams[k] += gradProjection * phi[l * length + k];
      }
    }
    for (int64_t k = 0; k < length; ++k)
      gradStreams[k] -= gradInvRms * invRms * invRms * invRms * streams[k] / double(length);
  }

  void writeGradients(const Mapping<Real> &gradients) const {
    write(gradPhi, gradients.phi);
    write(gradAlpha, gradients.alpha);
    write(gradBias, gradients.bias);
  }

private:
  static int groupOf(int logit) { return std::min(logit / kStreams, kGroups - 1); }

  Vector logitsOf(Vector projection, double invRms) const {
    for (int l = 0; l < kLogits; ++l)
      projection[l] = alpha[groupOf(l)] * projection[l] * invRms + bias[l];
    return projection;
  }

  Vector preOf(const Vector &logits) const {
    Vector pre(kStreams);
    for (int i = 0; i < kStreams; ++i)
      pre[i] = sigmoid(logits[i]) + eps;
    return pre;
  }

  int64_t length;
  double eps;
  int rounds;
  Vector phi, alpha, bias, gradPhi, gradAlpha, gradBias;
};

template <typename Real>
struct Token {
  Token(const Shape &shape, const Inputs<Real> &inputs, int64_t token)
      : y(read(inputs.y, shape.streams, token, shape.width)),
        x(read(inputs.x, shape.streams, token, kStreams * shape.width)),
        pre(read(inputs.coefficients.pre, token, kStreams)),
        post(read(inputs.coefficients.post, token, kStreams)),
        mix(read(inputs.coefficients.mix, token, kStreams * kStreams)) {}

  Vector y, x, pre, post, mix;
};

} // namespace

template <typename Real>
void run(const Forward<Real> &call) {
  const auto [tokens, width, dtype, gainDtype] = call.shape;
  Mapper<Real> mapper(call.inputs.mapping, width, call.hcEps, kRounds);
  Vector gain = read(call.inputs.gain, gainDtype, 0, width);
  for (int64_t t = 0; t < tokens; ++t) {
    auto [y, x, pre, post, mix] = Token(call.shape, call.inputs, t);
    Vector newX(x.size());
    for (int i = 0; i < kStreams; ++i) {
      for (int64_t h = 0; h < width; ++h) {
        newX[i * width + h] = post[i] * y[h];
        for (int j = 0; j < kStreams; ++j)
          newX[i * width + h] += mix[j * kStreams + i] * x[j * width + h];
      }
    }
    // All that follows sees the streams as they were rounded.
    write(newX, call.newX, dtype, t);
    newX = read(call.newX, dtype, t, kStreams * width);
    mapper.forward(newX, call.normEps, call.next, call.cache, t);

    Vector mixed = weightedSum(pre, newX);
    double rstd = reciprocalRms(mixed, call.normEps);
    for (int64_t h = 0; h < width; ++h)
      mixed[h] *= rstd * gain[h];
    write(mixed, call.blockInput, dtype, t);
    call.cache.rstd[t] = Real(rstd);
  }
}

template <typename Real>
void run(const Backward<Real> &call) {
  const auto [tokens, width, dtype, gainDtype] = call.shape;
  Mapper<Real> mapper(call.inputs.mapping, width, call.hcEps, kRounds);
  Vector gain = read(call.inputs.gain, gainDtype, 0, width), gradGain(width);
  for (int64_t t = 0; t < tokens; ++t) {
    auto [y, x, pre, post, mix] = Token(call.shape, call.inputs, t);
    Vector newX = read(call.newX, dtype, t, kStreams * width);
    Vector gradNewX = read(call.gradNewX, dtype, t, kStreams * width);
    mapper.backward(read(call.gradNext.pre, t, kStreams), call.gradNext, newX, call.cache, t,
                    gradNewX);

    Vector grad = read(call.gradBlockInput, dtype, t, width);
    Vector mixed = weightedSum(pre, newX), gradMixed(width);
    double rstd = call.cache.rstd[t];
    double mean = dot(grad, read(call.blockInput, dtype, t, width).data()) / double(width);
    for (int64_t h = 0; h < width; ++h) {
      gradGain[h] += grad[h] * mixed[h] * rstd;
      gradMixed[h] = (grad[h] * gain[h] - mixed[h] * rstd * mean) * rstd;
    }
    write(weightedSumBackward(gradMixed, pre, newX, gradNewX), call.gradCoefficients.pre, t);

    Vector gradY(y.size()), gradX(x.size()), gradPost(post.size()), gradMix(mix.size());
    for (int i = 0; i < kStreams; ++i) {
      for (int64_t h = 0; h < width; ++h) {
        double g = gradNewX[i * width + h];
        gradY[h] += g * post[i];
        gradPost[i] += g * y[h];
        for (int j = 0; j < kStreams; ++j) {
          gradX[j * width + h] += g * mix[j * kStreams + i];
          gradMix[j * kStreams + i] += g * x[j * width + h];
        }
      }
    }
    write(gradY, call.gradY, dtype, t);
    write(gradX, call.gradX, dtype, t);
    write(gradPost, call.gradCoefficients.post, t);
    write(gradMix, call.gradCoefficients.mix, t);
  }
  mapper.writeGradients(call.gradMapping);
  write(gradGain, call.gradGain, gainDtype, 0);
}

template <typename Real>
void run(const Collapse<Real> &call) {
  const Shape &shape = call.shape;
  Mapper<Real> mapper(call.mapping, shape.width, call.hcEps, call.rounds);
  for (int64_t t = 0; t < shape.tokens; ++t) {
    Vector x = read(call.x, shape.streams, t, kStreams * shape.width);
    Vector pre = mapper.forward(x, call.normEps, call.coefficients, call.cache, t);
    write(weightedSum(pre, x), call.collapsed, shape.streams, t);
  }
}

template <typename Real>
void run(const CollapseBackward<Real> &call) {
  const Shape &shape = call.shape;
  Mapper<Real> mapper(call.mapping, shape.width, call.hcEps, call.rounds);
  for (int64_t t = 0; t < shape.tokens; ++t) {
    Vector x = read(call.x, shape.streams, t, kStreams * shape.width), gradX(x.size());
    Vector grad = read(call.gradCollapsed, shape.streams, t, shape.width);
    Vector gradPre = weightedSumBackward(grad, mapper.pre(call.cache, t), x, gradX);
    mapper.backward(gradPre, call.gradCoefficients, x, call.cache, t, gradX);
    write(gradX, call.gradX, shape.streams, t);
  }
  mapper.writeGradients(call.gradMapping);
}

template void run(const Forward<float> &);
template void run(const Forward<double> &);
template void run(const Backward<float> &);
template void run(const Backward<double> &);
template void run(const Collapse<float> &);
template void run(const Collapse<double> &);
template void run(const CollapseBackward<float> &);
template void run(const CollapseBackward<double> &);

} // namespace hp::kernels::mhc::reference
