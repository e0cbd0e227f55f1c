// The maths of kernels.h on the CPU, a pair at a time.
#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "../schedule.h"

namespace seqtrain::attention {
namespace {

using Scalar = ScalarAmong<c10::Half, c10::BFloat16>;

Scalar* row_of(const Heads& tensor, int item, int head, int index) {
  return tensor.of<Scalar>(item, head) + int64_t(index) * tensor.row_stride;
}

Real dot(const Scalar* a, const Scalar* b, int depth) {
  Real sum = 0;
  for (int i = 0; i < depth; ++i) sum += Real(a[i]) * Real(b[i]);
  return sum;
}

// Calls body(query, key) for every pair that is seen.
template <Side kRows, typename Body>
void for_pairs(const Problem& problem, int item, int head, Body body) {
  const int64_t length = problem.lengths.data ? problem.lengths[item] : problem.keys;
  TORCH_CHECK_VALUE(0 <= length && length <= problem.keys, "lengths must be between 0 and the ", problem.keys,
                    " keys, got ", length);
  for (const Pass& pass : passes_of(problem)) {
    for (int number = 0; number < pass.count; ++number) {
      const Part& part = pass.parts[number];
      const Listing& rows = part.rows<kRows>();
      for (int tile = rows.first_tile(); tile < rows.first_tile() + rows.tiles(); ++tile) {
        Range ranges[kTile], span{INT32_MAX, 0};
        for (int row = 0; row < kTile; ++row) {
          const Range range = ranges[row] = part.columns_of<kRows>(problem, length, tile * kTile + row);
          if (!range.empty()) span = {lesser(span.begin, range.begin), greater(span.end, range.end)};
        }
        const Walk walk = Walk::of<kRows>(problem.pattern, head, tile, span);
        for (int i = 0; i < walk.steps * kTile * kTile; ++i) {
          const Group group = walk.at(i / (kTile * kTile), i % kTile / kGroup);
          const int row = i / kTile % kTile, place = group.start + i % kGroup;
          if (!(group.viewers >> row / kGroup & 1) || place < ranges[row].begin || place >= ranges[row].end) continue;
          const int own = rows.index_at(tile * kTile + row), other = part.columns<kRows>().index_at(place);
          kRows == Side::queries ? body(own, other) : body(other, own);
        }
      }
    }
  }
}

}  // namespace

void attend(Context&, const Problem& p) {
  for (int item = 0; item < p.batch; ++item) {
    for (int head = 0; head < p.heads; ++head) {
      const int key_head = head / (p.heads / p.key_heads);
      const auto score = [&](int i, int j) {
        return p.scale * dot(row_of(p.q, item, head, i), row_of(p.k, item, key_head, j), p.depth);
      };
      std::vector<ExpSum<Real>> totals(p.queries);
      std::vector<Real> sums(int64_t(p.queries) * p.depth);
      for_pairs<Side::queries>(p, item, head, [&](int i, int j) { totals[i].add({score(i, j), 1}); });
      for_pairs<Side::queries>(p, item, head, [&](int i, int j) {
        const Real weight = std::exp(score(i, j) - totals[i].log());
        for (int d = 0; d < p.depth; ++d) sums[i * p.depth + d] += weight * Real(row_of(p.v, item, key_head, j)[d]);
      });
      for (int i = 0; i < p.queries; ++i) {
        p.log_totals[(int64_t(item) * p.heads + head) * p.queries + i] =
            greater(totals[i].log() * kLog2OfE, kNothingSeen);
        std::copy_n(&sums[i * p.depth], p.depth, row_of(p.output, item, head, i));
      }
    }
  }
}

void differentiate(Context&, const Problem& p, const Gradients& g) {
  const int sharers = p.heads / p.key_heads;
  for (int item = 0; item < p.batch; ++item) {
    for (int key_head = 0; key_head < p.key_heads; ++key_head) {
      std::vector<Real> dk(int64_t(p.keys) * p.depth), dv(dk);
      for (int head = key_head * sharers; head < (key_head + 1) * sharers; ++head) {
        std::vector<Real> dq(int64_t(p.queries) * p.depth);
        for_pairs<Side::keys>(p, item, head, [&](int i, int j) {
          const Scalar *q = row_of(p.q, item, head, i), *k = row_of(p.k, item, key_head, j),
                       *upstream = row_of(g.d_output, item, head, i);
          const Real weight = std::exp2(p.scale * kLog2OfE * dot(q, k, p.depth) -
                                        p.log_totals[(int64_t(item) * p.heads + head) * p.queries + i]);
          const Real ds = p.scale * weight *
                          (dot(upstream, row_of(p.v, item, key_head, j), p.depth) -
                           dot(upstream, row_of(p.output, item, head, i), p.depth));
          for (int d = 0; d < p.depth; ++d) {
            dq[i * p.depth + d] += ds * Real(k[d]);
            dk[j * p.depth + d] += ds * Real(q[d]);
            dv[j * p.depth + d] += weight * Real(upstream[d]);
          }
        });
        for (int i = 0; i < p.queries; ++i) std::copy_n(&dq[i * p.depth], p.depth, row_of(g.dq, item, head, i));
      }
      for (int j = 0; j < p.keys; ++j) {
        std::copy_n(&dk[j * p.depth], p.depth, row_of(g.dk, item, key_head, j));
        std::copy_n(&dv[j * p.depth], p.depth, row_of(g.dv, item, key_head, j));
      }
    }
  }
}

}  // namespace seqtrain::attention
