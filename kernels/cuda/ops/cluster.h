// For a kernel whose SPLITS workgroups along grid axis 0 form a cluster, which needs sm_90 or
// later.

#if SPLITS > 1
#define FR_CLUSTER __cluster_dims__(SPLITS, 1, 1)
#else
#define FR_CLUSTER
#endif

// Threads that have left the kernel are not waited for.
FR_INLINE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A workgroup's shared memory ends with it, so it must stay until the others have read that. Their
// loads have arrived by then, since they have stored what they made of them.
FR_INLINE void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of another workgroup.
template <class T>
FR_INLINE const T* in_cluster(const T* own, int split) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(split));
  return own;
}
