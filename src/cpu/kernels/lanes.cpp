// Scalar ops, loads and stores, as loops over lanes.
//
// Each loop is flattened. A copy of a standard inline function, left out of line here, could be
// the one that the linker keeps for processors that lack this variant's instructions.

#include "base/half.h"
#include "cpu/kernels/scalar_ops.h"

namespace cupola::cpu::CUPOLA_ISA {
namespace {

template <class T>
T at(const void* array, int64_t i) {
  if constexpr (std::same_as<T, bool>) {
    return at<uint8_t>(array, i) != 0;  // In a caller's tensor, any byte but zero is true.
  } else {
    return static_cast<const T*>(array)[i];
  }
}

/// Sets result[i] = f(i). Lanes are independent, even where `result` is an operand too.
template <class T, class Function>
void generate(void* result, int64_t lanes, Function f) {
#pragma omp simd
  for (int64_t i = 0; i < lanes; ++i) static_cast<T*>(result)[i] = static_cast<T>(f(i));
}

template <class T, class Result, class Function>
[[gnu::flatten]] void apply(void* result, const void* a, const void* b, const void* /*c*/,
                            int64_t lanes) {
  generate<Result>(result, lanes, [=](int64_t i) { return Function()(at<T>(a, i), at<T>(b, i)); });
}

template <class T>
[[gnu::flatten]] void where(void* result, const void* condition, const void* a, const void* b,
                            int64_t lanes) {
  generate<T>(result, lanes, [=](int64_t i) {
    const T chosen = at<T>(a, i), otherwise = at<T>(b, i);
    return at<uint8_t>(condition, i) != 0 ? chosen : otherwise;
  });
}

template <class From, class To>
[[gnu::flatten]] void cast(void* result, const void* a, const void* /*b*/, const void* /*c*/,
                           int64_t lanes) {
  generate<Held<To>>(result, lanes, [=](int64_t i) { return convert<To>(at<From>(a, i)); });
}

template <class T>
[[gnu::flatten]] void gather(void* result, const void* tensor, const void* positions,
                             const void* /*c*/, int64_t lanes) {
  generate<Held<T>>(result, lanes,
                    [=](int64_t i) { return at<T>(tensor, at<int64_t>(positions, i)); });
}

template <class T>
[[gnu::flatten]] void load(void* to, const void* from, int64_t step, int64_t lanes) {
  if (step == 0) {
    generate<Held<T>>(to, lanes, [value = at<T>(from, 0)](int64_t) { return value; });
  } else if (step == 1) {
    generate<Held<T>>(to, lanes, [=](int64_t i) { return at<T>(from, i); });
  } else {
    generate<Held<T>>(to, lanes, [=](int64_t i) { return at<T>(from, i * step); });
  }
}

/// A 16-bit float gives its bits, since a loop that stores a class does not vectorise.
template <class T>
auto stored_form(Held<T> value) {
  if constexpr (std::is_class_v<T>) {
    return T(value).bits;
  } else {
    return value;
  }
}

template <class T>
[[gnu::flatten]] void store(void* to, const void* from, int64_t step, int64_t lanes) {
  const auto element = [=](int64_t i) { return stored_form<T>(at<Held<T>>(from, i)); };
  using Stored = decltype(element(0));
  if (step == 1) return generate<Stored>(to, lanes, element);
  for (int64_t i = 0; i < lanes; ++i) static_cast<Stored*>(to)[i * step] = element(i);
}

template <class T, Typing kTyping, class Function>
Loop loop_if_typed(Function /*f*/) {
  if constexpr (kTyping == (std::floating_point<T> ? Typing::integral : Typing::floating)) {
    return nullptr;
  } else {
    return apply<T, std::conditional_t<kTyping == Typing::predicate, bool, T>, Function>;
  }
}

template <class Operand>
Loop find_loop(Op op) {
  switch (op) {
#define CUPOLA_CASE(name, typing, value)           \
  case Op::name:                                   \
    return loop_if_typed<Operand, Typing::typing>( \
        []<class T>(T a, [[maybe_unused]] T b) { return value; });
    CUPOLA_CPU_SCALAR_OPS(CUPOLA_CASE)
#undef CUPOLA_CASE
    case Op::where: return where<Operand>;
    default: return nullptr;
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the lambdas are not called here.
constinit const LaneKernels kLanes{
    .apply =
        [](Op op, DType dtype) {
          return with_type(dtype, [&]<class T>(T) { return find_loop<Held<T>>(op); });
        },
    .cast =
        [](DType from, DType to) {
          return with_type(from, [&]<class From>(From) {
            return with_type(to, []<class To>(To) -> Loop { return cast<Held<From>, To>; });
          });
        },
    .gather = [](DType dtype) { return with_type(dtype, []<class T>(T) { return &gather<T>; }); },
    .load = [](DType dtype) { return with_type(dtype, []<class T>(T) { return &load<T>; }); },
    .store = [](DType dtype) { return with_type(dtype, []<class T>(T) { return &store<T>; }); },
};

}  // namespace cupola::cpu::CUPOLA_ISA
