// A team of TEAM neighbouring threads keeps one query, or one key, in its registers and walks along
// the others. Scores are computed again at each walk and never stored. A block serves one head.

constexpr Index TEAMS = THREADS / TEAM;

// This thread's share of a row of SIZE values.
template <Index SIZE> struct Share {
  static constexpr int COUNT = (SIZE + TEAM - 1) / TEAM;
  T values[COUNT] = {};

  template <class Visit> __device__ static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      int column = i * TEAM + threadIdx.x % TEAM;
      if (column < SIZE) visit(i, column);
    }
  }

  __device__ Share() {}
  __device__ Share(In rows, Index row, T factor = 1) {
    each([&](int i, int column) { values[i] = rows[row * SIZE + column] * factor; });
  }

  __device__ void add(T weight, const Share& other) {
    each([&](int i, int) { values[i] += weight * other.values[i]; });
  }

  __device__ T dot(const Share& other) const {
    T own = 0;
    each([&](int i, int) { own += values[i] * other.values[i]; });
    return combine<1, TEAM>(own, plus);
  }

  __device__ void store(Out rows, Index row, T factor = 1) const {
    each([&](int i, int column) { rows[row * SIZE + column] = values[i] * factor; });
  }
};

// Which of a head's `count` queries or keys this team has. One beyond the last repeats it without
// writing, since it must stay for the shuffles of its warp, unless that has nothing to do.
struct Place {
  Index head, first_of_block, own, row;
  bool writes, is_idle;

  __device__ explicit Place(Index count) {
    Index blocks = (count + TEAMS - 1) / TEAMS;
    head = blockIdx.x / blocks;
    first_of_block = blockIdx.x % blocks * TEAMS;
    writes = first_of_block + threadIdx.x / TEAM < count;
    is_idle = first_of_block + threadIdx.x / 32 * 32 / TEAM >= count;
    own = lesser(first_of_block + threadIdx.x / TEAM, count - 1);
    row = head * count + own;
  }
};

// A query's weights are exp(score - top) / total.
struct Softmax {
  T top, total;

  __device__ T operator()(T score) const {
    T weight = exp(score - top) / total;
    return ZERO_MASKED_ROWS && weight != weight ? 0 : weight;
  }
};

// One head's mask, which may be null, with its strides along queries and keys.
struct Masking {
  const T* mask;
  Index down, across;

  __device__ T score(T product, Index query, Index key) const {
    if (CAUSAL && key > query) return LOWEST;
    if (!mask) return product;
    T entry = mask[query * down + key * across];
    if (MASK_REPLACES) return entry != 0 ? entry : product;
    return entry == LOWEST ? entry : product + entry;
  }

  // A hidden score's weight is 0, but in a row that holds a NaN its gradient would not be.
  __device__ T passed(T dscore, Index query, Index key) const {
    if (CAUSAL && key > query) return 0;
    if (!mask) return dscore;
    T entry = mask[query * down + key * across];
    return (MASK_REPLACES ? entry == 0 : entry > LOWEST) ? dscore : 0;
  }
};

#define INPUTS                                                                              \
  Index queries, Index keys, In q, In k, In v, In mask, Ids mask_starts, Index mask_down, \
      Index mask_across, double scale
#define MASKING(head) Masking{mask ? mask + mask_starts[head] : nullptr, mask_down, mask_across}

struct Query {
  Place place;
  Masking masking;
  Share<DEPTH> scaled;
  const T* k;
  Index first_key, seen;  // a causal block stops at the last key that any of its queries sees
  Softmax softmax;

  __device__ Query(Place place, Masking masking, In q, In k, Index keys, T scale)
      : place(place), masking(masking), scaled(q, place.row, scale), k(k) {
    first_key = place.head * keys;
    seen = CAUSAL ? lesser(place.first_of_block + TEAMS, keys) : keys;
    T top = LOWEST;
    Sum sum;
    for (Index key = 0; key < seen; key++) {
      T next = score(key);
      if (next > top) {
        T shrink = exp(top - next);
        sum.total *= shrink, sum.excess *= shrink, top = next;
      }
      if (next != LOWEST) sum.add(exp(next - top));
    }
    // Causal masking alone may stand for a finite mask, which leaves no NaN in an empty row.
    bool is_zero = CAUSAL && !masking.mask && sum.total == 0;
    softmax = is_zero ? Softmax{0, 1} : Softmax{top, sum.total};
  }

  __device__ T score(Index key) const {
    return masking.score(scaled.dot(Share<DEPTH>(k, first_key + key)), place.own, key);
  }

  __device__ T weight(Index key) const { return softmax(score(key)); }
};

KERNEL attention(INPUTS, Out out) {
  Place place(queries);
  if (place.is_idle) return;
  Query query(place, MASKING(place.head), q, k, keys, scale);
  Share<WIDTH> mixed;
  for (Index key = 0; key < query.seen; key++)
    mixed.add(query.weight(key), Share<WIDTH>(v, query.first_key + key));
  if (place.writes) mixed.store(out, place.row);
}

// dq may be null. `summaries` gets three numbers for each query, for attention_key_grad: its
// softmax, and the mean of its weights' gradients under those weights.
KERNEL attention_query_grad(INPUTS, In dy, Out dq, Out summaries) {
  Place place(queries);
  if (place.is_idle) return;
  Query query(place, MASKING(place.head), q, k, keys, scale);
  Share<WIDTH> dmixed(dy, place.row);
  auto dweight = [&](Index key) { return dmixed.dot(Share<WIDTH>(v, query.first_key + key)); };
  Sum mean;
  for (Index key = 0; key < query.seen; key++) mean.add(query.weight(key) * dweight(key));
  if (place.writes && threadIdx.x % TEAM == 0) {
    T* summary = summaries + 3 * place.row;
    summary[0] = query.softmax.top, summary[1] = query.softmax.total, summary[2] = mean.total;
  }
  if (!dq) return;
  Share<DEPTH> dscaled;
  for (Index key = 0; key < query.seen; key++) {
    T dscore = query.weight(key) * (dweight(key) - mean.total);
    dscaled.add(query.masking.passed(dscore, place.own, key),
                Share<DEPTH>(k, query.first_key + key));
  }
  if (place.writes) dscaled.store(dq, place.row, scale);
}

// Either output may be null.
KERNEL attention_key_grad(INPUTS, In dy, In summaries, Out dk, Out dv) {
  Place place(keys);
  if (place.is_idle) return;
  Masking masking = MASKING(place.head);
  Share<DEPTH> key(k, place.row), dkey;
  Share<WIDTH> value(v, place.row), dvalue;
  for (Index query = CAUSAL ? place.first_of_block : 0; query < queries; query++) {
    Index row = place.head * queries + query;
    const T* summary = summaries + 3 * row;
    Share<DEPTH> scaled(q, row, scale);
    Share<WIDTH> dmixed(dy, row);
    T weight = Softmax{summary[0], summary[1]}(masking.score(scaled.dot(key), query, place.own));
    dvalue.add(weight, dmixed);
    dkey.add(masking.passed(weight * (dmixed.dot(value) - summary[2]), query, place.own), scaled);
  }
  if (place.writes && dk) dkey.store(dk, place.row);
  if (place.writes && dv) dvalue.store(dv, place.row);
}
