// Matrix products over a chunk whose number of rows only the device knows, which rules out cuBLAS. Two forms:
//
//   per cell:    result[cell, n] = sum over k     of a[cell, k] * b[n, k]
//   over cells:  result[m, n]    = sum over cells of a[cell, m] * b[cell, n], and a's column sums
//
// Results are never stored as such: each warp hands 16 rows of a tile to an epilogue, in the tensor cores' layout.
// Lane 4g + q holds, in sums[4j + 2r + e], the tile's column 8j + 2q + e of the warp's row g + 8r.
//
// An epilogue has `kOverCells`; `kHeavy`, if it takes long enough to be worth hiding behind another tile's products;
// `State prepare(row)`, which runs before the tile so that its loads are hidden; and
// `finish<kWidth>(state, tile, row, sums, column_sums)`, where `row` is the lane's first.
#pragma once

#include "cell_list.cuh"

namespace seqtrain::rnnt {
namespace {

constexpr int kWidestTile = 320;

struct Matrix {
  const Scalar* data;
  int rows, columns;
};

struct Tile {
  int row, column;   // the first
  int column_index;  // among the tiles of its row
  int split;         // which share of the cells, in a product over cells
  int begin, end;    // steps along the summed dimension
};

// How a product is cut into tiles. Neighbouring tiles share rows of `a`, which then come from L2.
struct Tiling {
  int height, width, depth;
  int row_tiles, column_tiles, steps;  // for a full chunk
  int splits;

  // A product over cells has few tiles, so its cells are split until `slots` tiles can run at once.
  Tiling(bool over_cells, Matrix a, Matrix b, int height, int width, int depth, int slots)
      : height(height),
        width(width),
        depth(depth),
        row_tiles(ceil_div(over_cells ? a.columns : a.rows, height)),
        column_tiles(ceil_div(over_cells ? b.columns : b.rows, width)),
        steps(ceil_div(over_cells ? a.rows : a.columns, depth)),
        splits(over_cells ? clamped(slots / (row_tiles * column_tiles), 1, a.rows / Chunk::kAlignment) : 1) {}

  __device__ Tiling for_rows(bool over_cells, int rows) const {
    Tiling result = *this;
    if (over_cells) result.steps = ceil_div(rows, depth);
    if (!over_cells || rows == 0) result.row_tiles = ceil_div(rows, height);
    return result;
  }

  __host__ __device__ int tiles() const { return row_tiles * column_tiles * splits; }

  __device__ Tile operator[](int index) const {
    const int column = index % column_tiles, row = index / column_tiles % row_tiles;
    const int split = index / column_tiles / row_tiles;
    return {row * height, column * width, column, split, steps * split / splits, steps * (split + 1) / splits};
  }
};

}  // namespace
}  // namespace seqtrain::rnnt
