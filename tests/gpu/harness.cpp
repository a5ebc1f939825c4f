// Runs a grid on the host. Each thread of a block is a fibre that pauses at barriers and shuffles.
// A warp runs as far ahead of the others as CUDA allows, so a missing barrier changes the result.

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

struct Dim { unsigned x, y; };
Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
enum Pause { AT_SHUFFLE, AT_BARRIER, AT_END, DIVERGED };

struct Fibre {
  jmp_buf place;  // swapcontext would make a system call at every switch
  bool started;
  Pause pause;
  char offered[8], stack[1 << 15];
} fibres[MAX_THREADS];

jmp_buf scheduler;
void (*body)(void**);
void** arguments;
bool reversed;

unsigned ordered(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

void pause(Pause reason) {
  fibres[threadIdx.x].pause = reason;
  if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;; pause(AT_END)) body(arguments);
}

Pause resume(unsigned thread) {
  threadIdx = {thread, 0};
  Fibre& fibre = fibres[thread];
  if (_setjmp(scheduler)) return fibres[threadIdx.x].pause;
  if (fibre.started) _longjmp(fibre.place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre.stack, 0, sizeof fibre.stack};
  makecontext(&context, serve, 0);
  fibre.started = true;
  setcontext(&context);
  __builtin_unreachable();
}

// Advances each member in turn. They must all stop for the same reason.
template <class Advance> Pause together(unsigned count, Advance advance) {
  Pause first = advance(ordered(0, count));
  for (unsigned i = 1; i < count; i++)
    if (advance(ordered(i, count)) != first) return DIVERGED;
  return first;
}

Pause run_warp(unsigned warp) {
  Pause reason;
  do reason = together(WARP, [=](unsigned lane) { return resume(warp * WARP + lane); });
  while (reason == AT_SHUFFLE);
  return reason;
}

}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

void exchange_in_warp(void* value, unsigned size, unsigned mask, int lanes) {
  if (mask != ~0u || unsigned(lanes) >= WARP) pause(DIVERGED);
  memcpy(fibres[threadIdx.x].offered, value, size);
  pause(AT_SHUFFLE);
  memcpy(value, fibres[threadIdx.x ^ lanes].offered, size);
  pause(AT_SHUFFLE);
}

// False if some threads reached a barrier or a shuffle that others did not.
extern "C" bool launch(void (*thread)(void**), void** values, unsigned columns, unsigned rows,
                       unsigned threads, bool backwards) {
  body = thread, arguments = values, reversed = backwards;
  gridDim = {columns, rows}, blockDim = {threads, 1};
  for (unsigned block = 0; block < columns * rows; block++) {
    blockIdx = {ordered(block % columns, columns), ordered(block / columns, rows)};
    Pause reason;
    do reason = together(threads / WARP, run_warp);
    while (reason == AT_BARRIER);
    if (reason == DIVERGED) {
      for (Fibre& fibre : fibres) fibre.started = false;
      return false;
    }
  }
  return true;
}
