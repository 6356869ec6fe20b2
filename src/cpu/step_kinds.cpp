// The kinds of step that the CPU runs. tasks/tasks.h describes their parameters.

#include "cpu/step_kinds.h"

#include <algorithm>

#include "cpu/tasks/tasks.h"
#include "ir/cells.h"
#include "ir/fourier.h"

namespace cupola::cpu {
namespace {

/// The CPU's own routines take no other types.
DType wide_float(const Parameters& p) {
  const DType dtype = p["dtype"];
  p.expect(dtype == DType::f32 || dtype == DType::f64);
  return dtype;
}

Reaches program(const Parameters& p) {
  const Json& code = p["program"];
  std::vector<DType> dtypes = code.at("inputs");
  for (const Json& dtype : code.at("outputs")) dtypes.push_back(dtype);
  const Ints elements = p.shape("elements");
  p.expect(elements.size() == dtypes.size());
  Reaches reaches;
  for (size_t i = 0; i < dtypes.size(); ++i)
    reaches.push_back(Reach::dense({elements[i]}, dtypes[i]));
  if (p.operands() > reaches.size()) reaches.push_back(Reach::dense({}, DType::i32));
  return reaches;
}

bool is_run(int64_t size, int64_t stride) { return size <= 1 || stride == 1; }

Reaches matmul(const Parameters& p) {
  const Ints c = p.shape("shape");
  p.expect(c.size() >= 2);
  Ints a = c, b = c;
  b.end()[-2] = c.back();
  a.back() = b.back() = p.size("depth");
  const DType dtype = wide_float(p);
  const Ints a_strides = p.integers(p["a_strides"]), b_strides = p.integers(p["b_strides"]);
  const Reaches reaches{Reach::strided(a, a_strides, dtype), Reach::strided(b, b_strides, dtype),
                        Reach::dense(c, dtype)};
  p.expect(reaches[2].high == 0 ||
           (is_run(a.back(), a_strides.back()) &&
            (is_run(b.back(), b_strides.back()) || is_run(c.back(), b_strides.end()[-2]))));
  return reaches;
}

Reaches routed(const Parameters& p) {
  const Ints stack = p.shape("stack"), strides = p.integers(p["strides"]);
  const int64_t rows = p.size("rows");
  p.expect(stack.size() == 3 && strides.size() == 3);
  p.expect(is_run(stack[2], strides[2]) || is_run(stack[1], strides[1]));
  const DType dtype = wide_float(p);
  return {Reach::dense({rows, stack[2]}, dtype), Reach::strided(stack, strides, dtype),
          Reach::dense({rows}, DType::i64), Reach::dense({rows, stack[1]}, dtype),
          Reach::dense({}, DType::i32)};
}

Reaches convolution(const Parameters& p) {
  const Ints x = p.shape("input"), filter = p.shape("filter"), result = p.shape("output");
  const int64_t groups = p.size("groups");
  p.expect(x.size() >= 2 && filter.size() == x.size() && result.size() == x.size());
  p.expect(groups > 0 && x.back() == __int128{filter.back()} * groups && filter[0] % groups == 0);
  p.expect(result[0] == x[0] && result.back() == filter[0]);
  const Ints strides = p.shape("strides"), padding = p.shape("padding");
  const Ints dilations = p.shape("dilations");
  for (const Ints* each : {&strides, &padding, &dilations}) p.expect(each->size() == x.size() - 2);
  for (size_t i = 0; i < strides.size(); ++i) {
    // The last window ends within the padded input.
    p.expect(result[i + 1] == 0 ||
             __int128{result[i + 1] - 1} * strides[i] + __int128{filter[i + 1] - 1} * dilations[i] <
                 x[i + 1] + 2 * padding[i]);
  }
  const DType dtype = wide_float(p);
  return {Reach::dense(x, dtype), Reach::dense(filter, dtype), Reach::dense(result, dtype)};
}

Reaches depthwise(const Parameters& p) {
  const Reaches reaches = convolution(p);
  p.expect(p.shape("filter")[0] == p.size("groups") && p.shape("filter").back() == 1);
  return reaches;
}

Reaches attention(const Parameters& p) {
  const Ints q = p.shape("query"), v = p.shape("value");
  const Json& strides = p["strides"];
  p.expect(q.size() == 4 && v.size() == 4 && v[0] == q[0] && strides.size() <= 5);
  p.expect(q[2] == 0 || (v[2] > 0 && q[2] % v[2] == 0));
  const DType dtype = wide_float(p);
  Reaches reaches;
  for (const Ints& shape : {q, Ints{v[0], v[1], v[2], q[3]}, v}) {
    Ints steps = p.integers(strides.at(reaches.size()));
    steps.at(3) = 1;
    reaches.push_back(Reach::strided(shape, steps, dtype));
  }
  for (size_t i = 3; i < strides.size(); ++i) {
    const bool is_boolean = i == 3 && p["boolean_mask"].get<bool>();
    reaches.push_back(Reach::strided({q[0], q[2], q[1], v[1]}, p.integers(strides[i]),
                                     is_boolean ? DType::boolean : dtype));
  }
  reaches.push_back(Reach::dense({q[0], q[1], q[2], v[3]}, dtype));
  return reaches;
}

Reaches scan(const Parameters& p) {
  p.expect(p.shape("shape").size() == 3);
  return Reaches(2, Reach::dense(p.shape("shape"), p["dtype"]));
}

Reaches compact(const Parameters& p) {
  const Ints shape = p.shape("shape");
  p.expect(shape.size() == 1 && shape[0] < INT64_MAX);
  return {Reach::dense(shape, DType::boolean), Reach::dense({shape[0] + 1}, DType::i64)};
}

Reaches sort(const Parameters& p) {
  p.expect(p.shape("shape").size() == 2);
  return {Reach::dense(p.shape("shape"), p["dtype"]), Reach::dense(p.shape("shape"), DType::i64)};
}

Reaches search(const Parameters& p) {
  const Ints shape = p.shape("shape");
  p.expect(shape.size() == 3);
  const DType dtype = p["dtype"].get<DType>() == DType::i64 ? DType::i64 : wide_float(p);
  return {Reach::dense({shape[0], shape[1]}, dtype), Reach::dense({shape[0], shape[2]}, dtype),
          Reach::dense({shape[0], shape[2]}, DType::i64)};
}

Reaches bag(const Parameters& p) {
  const Ints table = p.shape("table"), result = p.shape("output");
  const int64_t ids = p.size("ids"), offsets = p.size("offsets");
  const DType dtype = p["dtype"];
  p.expect(is_float(dtype) && !is_fp8(dtype) && table.size() == 2 && result.size() == 2);
  p.expect(result[0] <= offsets && table[1] <= result[1] && p.integer(p["skipped"]) >= -1);
  p.expect(p["mode"] == "sum" || p["mode"] == "mean" || p["mode"] == "max");
  Reaches reaches{Reach::dense(table, dtype), Reach::dense({ids}, DType::i64),
                  Reach::dense({offsets}, DType::i64),
                  Reach::strided({result[0], table[1]}, {result[1], 1}, dtype),
                  Reach::dense({}, DType::i32)};
  if (p.operands() > reaches.size()) reaches.push_back(Reach::dense({ids}, dtype));
  return reaches;
}

Reaches nms(const Parameters& p) {
  const int64_t boxes = p.size("boxes");
  return {Reach::dense({boxes, 4}, wide_float(p)), Reach::dense({boxes}, DType::i64),
          Reach::dense({}, DType::i64), Reach::dense({boxes}, DType::boolean)};
}

Reaches roi_align(const Parameters& p) {
  const Ints x = p.shape("input"), result = p.shape("output");
  p.expect(x.size() == 4 && result.size() == 4 && result[3] == x[3]);
  const DType dtype = wide_float(p);
  return {Reach::dense(x, dtype), Reach::dense({result[0]}, DType::i64),
          Reach::dense({result[0], 4}, dtype), Reach::dense(result, dtype)};
}

Reaches recurrence(const Parameters& p) {
  const Ints shape = p.shape("shape");
  p.expect(shape.size() == 4 && (shape[2] == 1 || shape[2] == 2) && shape[3] > 0);
  const Cell& cell = parse_cell(p["cell"].get<std::string>());
  const int64_t steps = shape[0], batch = shape[1], directions = shape[2], width = shape[3];
  const DType dtype = wide_float(p);
  return {Reach::dense({steps, batch, directions, cell.gates, width}, dtype),
          Reach::dense({directions, cell.gates, width, width}, dtype),
          Reach::dense({directions, cell.gates, width}, dtype),
          Reach::dense({cell.states, batch, directions, width}, dtype),
          Reach::dense({steps + cell.states - 1, batch, directions, width}, dtype)};
}

Reaches fourier(const Parameters& p) {
  const Ints shape = p.shape("shape");
  p.expect(shape.size() == 3);
  const Reach real = Reach::dense(shape, wide_float(p));
  const auto complex = [&](int64_t length) {
    return Reach::dense({shape[0], length, shape[2], 2}, wide_float(p));
  };
  switch (parse_transform(p["transform"].get<std::string>())) {
    case Transform::from_real: return {real, complex(shape[1] / 2 + 1)};
    case Transform::to_real: return {complex(shape[1] / 2 + 1), real};
    default: return Reaches(2, complex(shape[1]));
  }
}

template <auto kPrepare>
std::shared_ptr<const Task> task(Device&, const Step& step, std::string_view,
                                 const Bindings& sizes) {
  return kPrepare(step.parameters, sizes);
}

}  // namespace

const StepKinds& step_kinds() {
  // Never destroyed, as an engine may outlive the other statics.
  static const auto& kinds = *new StepKinds{{
      {"cpu.program", program, task<prepare_program>},
      {"cpu.matmul", matmul, task<prepare_matmul>},
      {"cpu.routed", routed, task<prepare_routed>},
      {"cpu.convolution", convolution, task<prepare_convolution>},
      {"cpu.depthwise", depthwise, task<prepare_depthwise>},
      {"cpu.attention", attention, task<prepare_attention>},
      {"cpu.masked_attention", attention, task<prepare_attention>},
      {"cpu.quantized_attention", attention, task<prepare_attention>},
      {"cpu.recurrence", recurrence, task<prepare_recurrence>},
      {"cpu.fourier", fourier, task<prepare_fourier>},
      {"cpu.scan", scan, task<prepare_scan>},
      {"cpu.compact", compact, task<prepare_compact>},
      {"cpu.sort", sort, task<prepare_sort>},
      {"cpu.search", search, task<prepare_search>},
      {"cpu.bag", bag, task<prepare_bag>},
      {"cpu.nms", nms, task<prepare_nms>},
      {"cpu.roi_align", roi_align, task<prepare_roi_align>},
  }};
  return kinds;
}

}  // namespace cupola::cpu
