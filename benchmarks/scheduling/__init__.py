"""What the benchmarks of firing schedules share: workloads, contenders, and the timing of arrivals."""
