package doctor

import (
	"errors"
	"os"
)

// ErrRXENamespace says why Soft-RoCE fails in a container with its own network.
var ErrRXENamespace = errors.New("an rxe device works only in the host's own network namespace, on an interface of that namespace")

// InFirstNamespace reports whether the process is in the host's network
// namespace, or cannot tell. Only that one shows the host-wide settings.
func InFirstNamespace() bool {
	_, everywhere := os.Stat("/proc/sys/net/core/somaxconn")
	_, hostWide := os.Stat("/proc/sys/net/core/netdev_max_backlog")
	return everywhere != nil || hostWide == nil
}
