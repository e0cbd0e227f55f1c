// Runs two chains of kernels at once. A CUDA graph captures them as two branches.
#pragma once

#include <map>

#include "cuda/launch.cuh"

namespace seqtrain::embedding_bag {

// Each thread has its own, so that one's capture takes in nothing of another's.
struct SecondStream {
  cudaStream_t stream;
  cudaEvent_t event;

  SecondStream() {
    int least, most;
    check(cudaDeviceGetStreamPriorityRange(&least, &most));
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, most));
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }
  SecondStream(const SecondStream&) = delete;
  ~SecondStream() { cudaEventDestroy(event), cudaStreamDestroy(stream); }
};

// What `urgent` launches goes to the second stream. The context's stream waits for it afterwards, even if something
// throws, so scratch memory is never reused too early.
template <typename Urgent, typename Usual>
void side_by_side(Context& context, const Urgent& urgent, const Usual& usual) {
  thread_local std::map<int, SecondStream> by_device;
  const SecondStream& second = by_device[current_device()];
  const cudaStream_t first = stream_of(context);
  const auto follow = [&](cudaStream_t waiting, cudaStream_t ahead) {
    check(cudaEventRecord(second.event, ahead));
    check(cudaStreamWaitEvent(waiting, second.event));
  };
  follow(second.stream, first);
  try {
    context.stream = second.stream;
    urgent();
    context.stream = first;
    usual();
  } catch (...) {
    follow(first, second.stream);
    throw;
  }
  follow(first, second.stream);
}

}  // namespace seqtrain::embedding_bag
