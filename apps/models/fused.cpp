#include "apps/models/fused.hpp"

#include <bit>
#include <cmath>
#include <numbers>

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>
#include <torch/csrc/autograd/custom_function.h>

// A kernel must be inlined to get the instructions of the function that runs it.
#define STRETTO_INLINE __attribute__((always_inline))

namespace stretto::detail::inline apps {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <class Kernel>
void run_plain(const Kernel& kernel, std::int64_t task) {
  kernel(task);
}

#ifdef __x86_64__
template <class Kernel>
[[gnu::target("avx2,fma")]] void run_avx2(const Kernel& kernel, std::int64_t task) {
  kernel(task);
}

template <class Kernel>
[[gnu::target("avx512f")]] void run_avx512(const Kernel& kernel, std::int64_t task) {
  kernel(task);
}
#endif

/// Rows are taken this many at a time, whatever the number of threads.
constexpr std::int64_t rows_per_task = 16;

std::int64_t count_rows(const at::Tensor& x) { return x.numel() / x.size(-1); }
std::int64_t count_tasks(const at::Tensor& x) {
  return (count_rows(x) + rows_per_task - 1) / rows_per_task;
}

/// Calls `on_row(row, offset)` for each row of a contiguous tensor, on LibTorch's threads.
template <class OnRow>
void for_each_row(const at::Tensor& x, OnRow on_row) {
  const std::int64_t rows = count_rows(x);
  const std::int64_t width = x.size(-1);
  const auto kernel = [=](std::int64_t task) STRETTO_INLINE {
    const std::int64_t end = std::min((task + 1) * rows_per_task, rows);
    for (std::int64_t row = task * rows_per_task; row < end; ++row) on_row(row, row * width);
  };
  auto run = &run_plain<decltype(kernel)>;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    run = &run_avx2<decltype(kernel)>;
  if (__builtin_cpu_supports("avx512f")) run = &run_avx512<decltype(kernel)>;
#endif
  // at::parallel_for is a template, which has no threads in code that is built without OpenMP.
  const at::Tensor tasks = at::arange(count_tasks(x), at::kLong);
  const auto run_tasks = [&](char** data, const std::int64_t* /*strides*/, std::int64_t count) {
    const std::int64_t first = *reinterpret_cast<const std::int64_t*>(*data);
    for (std::int64_t task = first; task < first + count; ++task) run(kernel, task);
  };
  at::TensorIteratorConfig().add_const_input(tasks).build().for_each(
      run_tasks, (at::internal::GRAIN_SIZE / (rows_per_task * width)) + 1);
}

const float* in(const at::Tensor& tensor) { return tensor.const_data_ptr<float>(); }
float* out(const at::Tensor& tensor) { return tensor.mutable_data_ptr<float>(); }

/// With no branch and no call, so that loops over it are vectorised. It passes a NaN on.
STRETTO_INLINE inline float sigmoid(float z) {
  constexpr float limit = 40;
  // Adding this leaves a whole number in the last bits.
  constexpr float rounder = 0x1.8p23F;
  // NOLINTNEXTLINE(modernize-use-std-numbers): it is the part of ln 2 whose multiples are exact.
  constexpr float ln2_high = 0x1.62e4p-1F;
  constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
  const float x = -std::min(std::max(z, -limit), limit);
  // exp(x) is 2^n exp(r), and Taylor's series of that is exact to the last bit by its eighth term.
  const float shifted = (x * std::numbers::log2e_v<float>)+rounder;
  const float n = shifted - rounder;
  const float r = x - (n * ln2_high) - (n * ln2_low);
  float series = 1.F / 5040;
  series = (series * r) + (1.F / 720);
  series = (series * r) + (1.F / 120);
  series = (series * r) + (1.F / 24);
  series = (series * r) + (1.F / 6);
  series = (series * r) + 0.5F;
  series = (((series * r) + 1) * r) + 1;
  const auto power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
  return (z < -limit ? 0.F : 1.F) / (1 + (series * power));
}

// 1 + tanh(u) is twice the sigmoid of 2u.
constexpr auto gelu_linear = static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
constexpr float gelu_cubic = gelu_linear * 0.044715F;

struct Gelu : torch::autograd::Function<Gelu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input) {
    context->save_for_backward({input});
    const at::Tensor output = at::empty_like(input);
    for_each_row(input, [x = in(input), y = out(output), width = input.size(-1)](
                            std::int64_t /*row*/, std::int64_t first) STRETTO_INLINE {
#pragma omp simd
      for (std::int64_t i = first; i < first + width; ++i) {
        y[i] = x[i] * sigmoid(x[i] * (gelu_linear + (gelu_cubic * x[i] * x[i])));
      }
    });
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor input = context->get_saved_variables()[0];
    const at::Tensor given = gradients[0].contiguous();
    const at::Tensor result = at::empty_like(input);
    for_each_row(input, [x = in(input), dy = in(given), dx = out(result), width = input.size(-1)](
                            std::int64_t /*row*/, std::int64_t first) STRETTO_INLINE {
#pragma omp simd
      for (std::int64_t i = first; i < first + width; ++i) {
        const float square = gelu_cubic * x[i] * x[i];
        const float s = sigmoid(x[i] * (gelu_linear + square));
        dx[i] = dy[i] * s * (1 + ((1 - s) * x[i] * (gelu_linear + (3 * square))));
      }
    });
    return {result};
  }
};

struct SwiGlu : torch::autograd::Function<SwiGlu> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up) {
    context->save_for_backward({gate, up});
    const at::Tensor output = at::empty_like(gate);
    for_each_row(gate, [g = in(gate), u = in(up), y = out(output), width = gate.size(-1)](
                           std::int64_t /*row*/, std::int64_t first) STRETTO_INLINE {
#pragma omp simd
      for (std::int64_t i = first; i < first + width; ++i) y[i] = g[i] * sigmoid(g[i]) * u[i];
    });
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor given = gradients[0].contiguous();
    variable_list results{at::empty_like(given), at::empty_like(given)};
    for_each_row(given, [g = in(saved[0]), u = in(saved[1]), dy = in(given), dg = out(results[0]),
                         du = out(results[1]), width = given.size(-1)](
                            std::int64_t /*row*/, std::int64_t first) STRETTO_INLINE {
#pragma omp simd
      for (std::int64_t i = first; i < first + width; ++i) {
        const float s = sigmoid(g[i]);
        dg[i] = dy[i] * u[i] * s * (1 + ((1 - s) * g[i]));
        du[i] = dy[i] * g[i] * s;
      }
    });
    return results;
  }
};

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double epsilon) {
    const at::Tensor scales = at::empty({count_rows(input)}, at::kFloat);
    const at::Tensor output = at::empty_like(input);
    for_each_row(input, [x = in(input), w = in(weight), y = out(output), scale = out(scales),
                         width = input.size(-1), epsilon = static_cast<float>(epsilon)](
                            std::int64_t row, std::int64_t first) STRETTO_INLINE {
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (std::int64_t i = 0; i < width; ++i) squares += x[first + i] * x[first + i];
      const float s = scale[row] = 1 / std::sqrt((squares / static_cast<float>(width)) + epsilon);
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) y[first + i] = x[first + i] * s * w[i];
    });
    context->save_for_backward({input, weight, scales});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor given = gradients[0].contiguous();
    const at::Tensor result = at::empty_like(given);
    const at::Tensor by_task = at::zeros({count_tasks(given), given.size(-1)}, at::kFloat);
    for_each_row(given, [x = in(saved[0]), w = in(saved[1]), scale = in(saved[2]), dy = in(given),
                         dx = out(result), sums = out(by_task), width = given.size(-1)](
                            std::int64_t row, std::int64_t first) STRETTO_INLINE {
      float along = 0;
#pragma omp simd reduction(+ : along)
      for (std::int64_t i = 0; i < width; ++i) along += dy[first + i] * w[i] * x[first + i];
      const float s = scale[row];
      const float back = along * s * s / static_cast<float>(width);
      float* const dw = sums + (row / rows_per_task * width);
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) {
        dx[first + i] = s * ((dy[first + i] * w[i]) - (x[first + i] * back));
        dw[i] += dy[first + i] * x[first + i] * s;
      }
    });
    return {result, by_task.sum(0), {}};
  }
};

/// A `direction` of -1 turns back, which is also the turn's gradient.
at::Tensor rotated(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines,
                   float direction) {
  const at::Tensor output = at::empty_like(heads);
  for_each_row(heads, [x = in(heads), y = out(output), c = in(cosines), s = in(sines), direction,
                       tokens = heads.size(1), count = heads.size(2), half = heads.size(3) / 2](
                          std::int64_t row, std::int64_t low) STRETTO_INLINE {
    const std::int64_t high = low + half;
    const std::int64_t angle = (row / count % tokens * 2 * half) + half;
#pragma omp simd
    for (std::int64_t i = 0; i < half; ++i) {
      y[low + i] = (x[low + i] * c[angle + i]) - (x[high + i] * s[angle + i] * direction);
      y[high + i] = (x[high + i] * c[angle + i]) + (x[low + i] * s[angle + i] * direction);
    }
  });
  return output;
}

struct Rotation : torch::autograd::Function<Rotation> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& heads,
                            const at::Tensor& cosines, const at::Tensor& sines) {
    context->save_for_backward({cosines, sines});
    return rotated(heads, cosines, sines, 1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {rotated(gradients[0].contiguous(), saved[0], saved[1], -1), {}, {}};
  }
};

}  // namespace

at::Tensor fused_gelu(const at::Tensor& x) { return Gelu::apply(x.contiguous()); }

at::Tensor fused_swiglu(const at::Tensor& gate, const at::Tensor& up) {
  return SwiGlu::apply(gate.contiguous(), up.contiguous());
}

at::Tensor fused_rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  return RmsNorm::apply(x.contiguous(), weight, epsilon);
}

at::Tensor fused_rotate(const at::Tensor& heads, const at::Tensor& cosines,
                        const at::Tensor& sines) {
  return Rotation::apply(heads.contiguous(), cosines, sines);
}

}  // namespace stretto::detail::inline apps
