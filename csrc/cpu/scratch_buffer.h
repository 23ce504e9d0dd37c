// A growable buffer that one thread reuses across RoIs.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace kcpnet::cpu {

// SIMD code may read and write this many elements past the data in a scratch buffer.
constexpr int kScratchPadding = 64;

template <class T>
class ScratchBuffer {
 public:
  // Returns uninitialized memory for `count` + kScratchPadding elements. The previous contents may be discarded.
  T* reserve(size_t count) {
    count += kScratchPadding;
    if (count > capacity_) reallocate(count + count / 2);
    return data_.get();
  }

 private:
  struct Deleter {
    void operator()(T* data) const { std::free(data); }
  };

  __attribute__((noinline)) void reallocate(size_t capacity) {
    // For a very large RoI, the page faults of regular pages would take as long as computing the features.
    constexpr size_t kHugePageBytes = 2 << 20;
    const size_t alignment = capacity * sizeof(T) >= kHugePageBytes / 2 ? kHugePageBytes : 64;
    const size_t byte_count = (capacity * sizeof(T) + alignment - 1) / alignment * alignment;
    data_.reset();
    data_.reset(static_cast<T*>(std::aligned_alloc(alignment, byte_count)));
    if (!data_) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (alignment == kHugePageBytes) madvise(data_.get(), byte_count, MADV_HUGEPAGE);
#endif
    capacity_ = capacity;
  }

  std::unique_ptr<T, Deleter> data_;
  size_t capacity_ = 0;
};

}  // namespace kcpnet::cpu
