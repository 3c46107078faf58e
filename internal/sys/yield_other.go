//go:build !linux

package sys

// YieldThread does nothing where there is no Soft-RoCE.
func YieldThread() {}
