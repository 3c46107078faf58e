//go:build !amd64 && !arm64

package mlx5

// Without a doorbell routine no device opens, so the functions never run.
const hasDoorbell = false

func ring(*doorbell, uintptr) {}
func fenceStores()            {}
func fenceLoads()             {}
