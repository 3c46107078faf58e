package rdmatest

import (
	"context"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// NFSServer is the guest kernel's NFS server. It listens on every address, on
// RDMA port 20049 and TCP port 2049, for versions 3 and 4, and lets root be
// root. All tests of a package share it. Use it from one goroutine at a time.
type NFSServer struct {
	// Dir is the exported folder, which is "/" to an NFSv4 client. It is in
	// memory, and every user may write to it.
	Dir string
	// Device is the device to reach the server on.
	Device *Device

	stopped, started bool
}

// NFS returns the server that [WithNFS] started. It calls Guest. When the test
// ends, the server is running and out of its grace period.
func NFS(t testing.TB) *NFSServer {
	t.Helper()
	server := &NFSServer{Dir: guest.Export, Device: Guest(t)}
	if !guest.HasNFS() {
		t.Fatal("rdmatest: this test needs rdmatest.Main(m, rdmatest.WithNFS())")
	}
	t.Cleanup(func() {
		if server.stopped {
			server.Start(t)
		}
		if server.started {
			server.EndGrace(t)
		}
	})
	return server
}

// Stop closes the server's connections, and makes it forget its clients.
func (s *NFSServer) Stop(t testing.TB) {
	t.Helper()
	must(t, guest.StopNFS())
	s.stopped = true
}

// Start starts a stopped server, with a new write verifier. As after a crash,
// it may refuse new opens for a grace period of 10 seconds.
func (s *NFSServer) Start(t testing.TB) {
	t.Helper()
	must(t, guest.StartNFS(context.Background()))
	s.stopped, s.started = false, true
}

// Restart is Stop and then Start.
func (s *NFSServer) Restart(t testing.TB) {
	t.Helper()
	s.Stop(t)
	s.Start(t)
}

// EndGrace ends the grace period that follows Start.
func (s *NFSServer) EndGrace(t testing.TB) {
	t.Helper()
	must(t, guest.EndNFSGrace())
}
