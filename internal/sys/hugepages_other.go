//go:build !linux

package sys

// AdviseHugePages does nothing where there is no RDMA.
func AdviseHugePages([]byte) {}
