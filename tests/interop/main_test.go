// Package interop tests Verbena against other implementations in the guest:
// Linux's own NFS client and server, rdma-core's tools, and iproute2.
package interop

import (
	"testing"

	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithNFS(), rdmatest.WithMLX5()) }
