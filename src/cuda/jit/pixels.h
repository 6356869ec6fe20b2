#pragma once

// The scalar work before and after a kernel on images, printed as the functors that
// kernels/image/pixels.cuh describes.

#include "cuda/jit/parts.h"

namespace cupola::cuda {

/// The axes of a channels-last tensor, once it has three spatial ones.
enum Axis : uint8_t { kImage, kZ, kY, kX, kChannel };
Shape with_five_axes(Shape shape);
/// Those sizes as a kernel's Pixel.
std::string print_sizes(Instantiation& text, const Shape& sizes);

/// What a kernel does at a pixel to read or to write a tensor.
class PixelAccess {
 public:
  static PixelAccess reading(const Emitter& emitter, Value image);
  /// Writes the region's outputs, given the result of `anchor`. None unless they follow from it
  /// element by element. They may have their channels first, and lack the end of a spatial axis.
  static std::optional<PixelAccess> writing(const Emitter& emitter, const Values& outputs,
                                            Value anchor);

  /// Those of the tensor, with five axes.
  [[nodiscard]] const Shape& sizes() const { return sizes_; }
  /// Whether channels lie side by side in memory, rather than pixels.
  [[nodiscard]] bool is_channels_last() const { return is_channels_last_; }
  /// Whether it writes another view of the anchor than the anchor's own.
  [[nodiscard]] bool is_viewed() const { return is_viewed_; }
  [[nodiscard]] int element_bytes() const { return element_bytes_; }
  /// The longest run along `axis` that divides `count`, and is one access to memory.
  [[nodiscard]] int widest(Axis axis, int64_t count) const;

  /// Defines the struct `name` for runs of `width` along `axis`, and returns it as an argument.
  std::string print(Instantiation& text, std::string_view name, Axis axis, int width) const;

 private:
  PixelAccess(Part part, Shape sizes) : part_(std::move(part)), sizes_(std::move(sizes)) {}

  void print_read(Printer& printer, Writer& out, const std::string& coordinates) const;
  void print_write(Printer& printer, Writer& out, const std::string& coordinates) const;
  [[nodiscard]] std::vector<int> code() const;

  Part part_;
  Shape sizes_;
  bool is_channels_last_ = false, is_viewed_ = false;
  int element_bytes_ = 0;
  Values outputs_;
  int sums_ = -1;  ///< The instruction that stands for the anchor's result.
  DType sum_ = DType::f32;
};

/// Defines the struct `name` for one axis of a `resample`, as kernels/image/resample.cuh describes
/// it, and returns it as an argument.
std::string print_taps(Instantiation& text, std::string_view name, Value positions, Value weights,
                       int width);

}  // namespace cupola::cuda
