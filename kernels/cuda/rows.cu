// A team of TEAM neighbouring threads works on each row of WIDTH values.

struct Row {
  Index number, first;
  bool leads;  // this thread writes what the row has just one of

  // A team beyond the last row does nothing, but must stay for the others' reductions.
  __device__ explicit Row(Index rows) {
    number = thread_index() / TEAM;
    first = number < rows ? threadIdx.x % TEAM : WIDTH;
    leads = first == 0;
  }

  // `visit` gets the flat index of each of this thread's values.
  template <class Visit> __device__ void each(Visit visit) const {
    for (Index column = first; column < WIDTH; column += TEAM) visit(number * WIDTH + column);
  }

  template <class Term> __device__ T sum(Term term) const {
    Sum own;
    each([&](Index i) { own.add(term(i)); });
    return combine<1, TEAM>(own.total, plus);
  }

  __device__ T largest(In x) const {
    T top = LOWEST;
    each([&](Index i) { top = maximum(top, x[i]); });
    return combine<1, TEAM>(top, maximum);
  }
};

// softmax(x)[i] = exp(x[i] - top) / total
struct Softmax {
  T top, total;

  __device__ Softmax(Row row, In x) {
    T shift = top = row.largest(x);
    total = row.sum([=](Index i) { return exp(x[i] - shift); });
  }

  __device__ T operator()(T value) const { return exp(value - top) / total; }
};
