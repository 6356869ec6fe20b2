#pragma once

// A warp's tensor-core product: C[16, 8] += A[16, K] B[8, K]^T.
// K is two chunks long, so counted in 32-bit words every type has the same layout. Each register of
// an operand is a matrix of 8 rows by one chunk, of which a lane holds word lane % 4 of row lane
// / 4.
//
// All that depends on the type is in an Atom, which is printed from its row in jit/atom.cpp:
//
//   Left, Right, Accumulator   the types
//   kDepth                     K, in elements
//   kRounds                    whether operands must be rounded to TF32 first
//   kTransposes                whether ldmatrix and its kin can transpose them
//   kPromotes                  whether tensor cores keep only some 14 bits of a sum
//   mma(c, a, b)               the instruction, or on sm_75 its pieces
//
// All 32 lanes must call these functions together.

#include "core/copy.cuh"
#include "core/scalar.cuh"

constexpr int kMmaRows = 16, kMmaColumns = 8;

/// Rows 0-7 and 8-15 of the first chunk, then of the second.
struct FragmentA {
  u32 at[4];
};

/// The first chunk and the second.
struct FragmentB {
  u32 at[2];
};

/// B for two adjacent accumulators.
struct FragmentPair {
  FragmentB at[2];
};

/// at[i][j] is row fragment_row() + 8 * i, column fragment_column() + j.
template <class Sum>
struct AccumulatorOf {
  using Element = Sum;
  Sum at[2][2];
};
using Accumulator = AccumulatorOf<f32>;

/// Adds a short sum of the tensor cores' to one that has all of float32's bits.
CUPOLA_DEVICE void promote(Accumulator& sums, const Accumulator& part) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums.at[i / 2][i % 2] += part.at[i / 2][i % 2];
}

/// The product of FP8 fragments on tensor cores that have none. Both are widened in the same order,
/// so it does not matter that this is not the depth's own.
template <class Left, class Right>
CUPOLA_DEVICE void multiply_in_halves(Accumulator& sums, const FragmentA& a, const FragmentB& b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int chunk = i / 2, shift = i % 2 * 16;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums.at[0][0]), "+f"(sums.at[0][1]), "+f"(sums.at[1][0]), "+f"(sums.at[1][1])
        : "r"(as_f16_pair<Left>(a.at[2 * chunk] >> shift)),
          "r"(as_f16_pair<Left>(a.at[2 * chunk + 1] >> shift)),
          "r"(as_f16_pair<Right>(b.at[chunk] >> shift)));
  }
}

CUPOLA_DEVICE int fragment_row() { return threadIdx.x % 32 / 4; }
CUPOLA_DEVICE int fragment_column() { return threadIdx.x % 4 * 2; }

struct Matrices {
  u32 at[4];
};

CUPOLA_DEVICE FragmentA as_a(Matrices m) { return {m.at[0], m.at[1], m.at[2], m.at[3]}; }
CUPOLA_DEVICE FragmentPair as_pair(Matrices m) { return {m.at[0], m.at[1], m.at[2], m.at[3]}; }

/// Each lane gives the address of one chunk: row lane % 8 of matrix lane / 8.
CUPOLA_DEVICE Matrices load_matrices(SharedAddress row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
               : "r"(row)
               : "memory");
  return m;
}

/// The same, with each matrix transposed as 8 x 8 elements of 16 bits.
CUPOLA_DEVICE Matrices load_matrices_transposed(SharedAddress row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
               : "r"(row)
               : "memory");
  return m;
}

/// The reverse of those two, on sm_90 and later.
CUPOLA_DEVICE void store_matrices(SharedAddress row, Matrices m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3])
               : "memory");
}
CUPOLA_DEVICE void store_matrices_transposed(SharedAddress row, Matrices m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m.at[0]), "r"(m.at[1]), "r"(m.at[2]), "r"(m.at[3])
               : "memory");
}

/// One matrix, transposed as 8 x 8 elements of 16 bits.
CUPOLA_DEVICE u32 transpose_matrix(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

/// Rounds to nearest. Tensor cores would truncate, and that bias does not average out in a sum.
CUPOLA_DEVICE u32 round_to_tf32(f32 x) {
  u32 rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));  // One instruction instead of three.
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return rounded;
}

/// The product of float32 fragments, each as the sum of a high and a low part of TF32. It leaves
/// out only the product of the low parts. Tensor cores truncate a sum, so they get just a short
/// one.
CUPOLA_DEVICE void multiply_in_parts(Accumulator& sums, const FragmentA& a, const FragmentB& b) {
  const auto high = [](auto whole) {
    CUPOLA_UNROLL for (u32& word : whole.at) word = round_to_tf32(__uint_as_float(word));
    return whole;
  };
  const auto low = [](auto whole) {
    CUPOLA_UNROLL for (u32& word : whole.at) {
      const f32 x = __uint_as_float(word);
      word = __float_as_uint(x - __uint_as_float(round_to_tf32(x)));
    }
    return whole;
  };
  Accumulator part = {};
  const auto add = [&](const FragmentA& x, const FragmentB& y) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(part.at[0][0]), "+f"(part.at[0][1]), "+f"(part.at[1][0]), "+f"(part.at[1][1])
        : "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]), "r"(y.at[0]), "r"(y.at[1]));
  };
  add(low(a), high(b));
  add(high(a), low(b));
  // The low part of an infinity is NaN. Without that, the high parts give the right result.
  CUPOLA_UNROLL for (int i = 0; i < 4; ++i) part.at[i / 2][i % 2] =
      fminf(part.at[i / 2][i % 2], 0x1p127f);
  add(high(a), high(b));
  promote(sums, part);
}

/// A float32 as an operand of the atom.
template <class Atom>
CUPOLA_DEVICE u32 to_operand(f32 x) {
  return Atom::kRounds ? round_to_tf32(x) : __float_as_uint(x);
}

/// Words as they lie in memory, made ready for the atom.
template <class Atom>
CUPOLA_DEVICE Matrices to_operands(Matrices m) {
  if constexpr (Atom::kRounds) {
#pragma unroll
    for (u32& word : m.at) word = round_to_tf32(__uint_as_float(word));
  }
  return m;
}

/// One product's result as the next one's A, with no exchange between lanes: the kDepth columns
/// that start at accumulator `c`, rounded. For TF32 they come in the order 0 2 4 6 1 3 5 7, which B
/// must follow. For eight bits they are quantised, and come as 0 1 8 9 2 3 10 11 and so on.
template <class Atom>
CUPOLA_DEVICE FragmentA to_fragment(const Accumulator* c) {
  FragmentA a;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(typename Atom::Left) == 1) {
      const f32(&low)[2] = c[i / 2 * 2].at[i % 2], (&high)[2] = c[i / 2 * 2 + 1].at[i % 2];
      store_quantized<4>(reinterpret_cast<typename Atom::Left*>(&a.at[i]),
                         {low[0], low[1], high[0], high[1]});
    } else if constexpr (sizeof(typename Atom::Left) == 2) {
      a.at[i] = narrow_pair<typename Atom::Left>(c[i / 2].at[i % 2][0], c[i / 2].at[i % 2][1]);
    } else {
      a.at[i] = to_operand<Atom>(c->at[i % 2][i / 2]);
    }
  }
  return a;
}
