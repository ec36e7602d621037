// The order of work among streams. Nothing runs until something waits for it, and then only what
// CUDA promises to finish first. So a missing dependency gives a wrong result every time.
#pragma once
#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "memory.h"

using Work = std::function<void()>;

struct Task;
using Point = std::shared_ptr<Task>;  // null is a point that has been reached
struct Task {
  Work work;
  std::vector<Point> after;
  size_t number;
  bool is_done = false;
};

inline bool is_reached(const Point& point) { return !point || point->is_done; }

class Streams {
 public:
  struct Stream {
    int device;
    bool is_blocking;  // whether it takes turns with the legacy default stream
    bool is_destroyed = false;
    Point last;
  };

  Stream* create(int device, bool is_blocking) {
    return streams_.emplace_back(new Stream{device, is_blocking}).get();
  }

  // The handles 0 and 1 are the device's legacy default stream, and 2 is the thread's own.
  Stream& find(void* handle, int device) {
    thread_local std::map<int, Stream*> per_thread;
    if (Bits(handle) <= 2) {
      Stream*& stream = (Bits(handle) == 2 ? per_thread : legacy_)[device];
      return *(stream = stream ? stream : create(device, true));
    }
    for (auto& stream : streams_)
      if (stream.get() == handle && !stream->is_destroyed) return *stream;
    fail(kInvalidHandle, "the stream does not exist");
  }

  Point add(Stream& stream, Work work, std::vector<Point> after = {}) {
    Stream& legacy = find(nullptr, stream.device);
    after.push_back(stream.last);
    if (stream.is_blocking) after.push_back(legacy.last);
    if (&stream == &legacy)
      for (auto& other : streams_)
        if (other->is_blocking && other->device == stream.device) after.push_back(other->last);
    Point point = stream.last = join(std::move(after), std::move(work));
    if (pending_ > kMostPending) reach(point);
    return point;
  }

  // The end of all that a device has been given.
  Point all(int device) {
    std::vector<Point> ends;
    for (auto& stream : streams_)
      if (stream->device == device) ends.push_back(stream->last);
    return join(std::move(ends), nullptr);
  }

  void reach(const Point& point) {
    for (std::vector<Point> path{point}; !path.empty();) {
      Point task = path.back();
      if (is_reached(task)) {
        path.pop_back();
      } else if (!task->after.empty()) {
        path.push_back(task->after.back());
        task->after.pop_back();
      } else {
        task->is_done = true;
        if (Work work = std::exchange(task->work, nullptr)) pending_--, work();
      }
    }
  }

 private:
  static constexpr size_t kMostPending = 4096;  // a driver's queue is finite too
  static constexpr int kInvalidHandle = 400;

  // Where the order is open, the newest work goes first.
  Point join(std::vector<Point> after, Work work) {
    after.erase(std::remove_if(after.begin(), after.end(), is_reached), after.end());
    std::sort(after.begin(), after.end(), [](auto& a, auto& b) { return a->number < b->number; });
    pending_ += bool(work);
    return std::make_shared<Task>(Task{std::move(work), std::move(after), count_++});
  }

  std::vector<std::unique_ptr<Stream>> streams_;
  std::map<int, Stream*> legacy_;
  size_t count_ = 0, pending_ = 0;
};
