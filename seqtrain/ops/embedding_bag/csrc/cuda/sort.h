// The steps that CUB does. They have a file of their own because its headers are slow to compile.
#pragma once

#include "portable.h"

namespace seqtrain::embedding_bag {

// A row for each lookup, and the lookup's position. Lookups that count for nothing have the number of rows as theirs.
struct Keys {
  unsigned* rows;
  int* positions;
};

// Stable. The result may lie in the memory of `keys`, which is overwritten.
Keys sort_by_row(Context& context, Keys keys, int count, int rows);

struct Ranks {
  const int* data;  // for each sorted key, the number of distinct rows up to and including it
  int distinct;
};

// Waits for the device. Takes count > 0.
Ranks rank_rows(Context& context, Keys sorted, int count, int rows);

}  // namespace seqtrain::embedding_bag
