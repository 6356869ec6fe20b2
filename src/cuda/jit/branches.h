#pragma once

// A pointwise program picks among the parts of a concatenation by a tree of selects. Where there
// are many parts, those become branches, so that a thread works on its own part alone.

#include "cuda/jit/printer.h"

namespace cupola::cuda {

/// For each instruction, whether it is a select of such a tree that all lanes take alike.
std::vector<bool> branches_of(const Program& program);
/// The most lanes, up to `width`, that take all branches alike. None if the program has none.
std::optional<int> width_for_branches(const Program& program, int width);
/// For lines that are not whole runs: lanes that each take a share of the line made of the axes
/// from `axis` on. The last lanes may repeat its last element.
Program with_spread_lanes(Program program, int axis, int width);
/// The first axis for which those lanes take all branches alike, if there is one.
std::optional<int> axis_for_branches(const Program& program, int width);

/// Computes `roots` from what is `known`.
void print_with_branches(const Program& program, const std::vector<int>& roots,
                         std::vector<bool> known, Printer& printer, Writer& out);

}  // namespace cupola::cuda
