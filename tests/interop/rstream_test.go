package interop

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/tests/internal/rstream"
)

const rstreamPort = 7471

// rstreamTests use up credits and targets in every proportion. Their other flags make rstream
// block or spin, and give it a small buffer or a keep-alive.
var rstreamTests = map[rstream.Test]string{
	{Size: 17, Count: 1, Iterations: 300, Verify: true}:    "-T b -k 1",
	{Size: 61, Count: 1200, Iterations: 2, Verify: true}:   "-T n",
	{Size: 5003, Count: 40, Iterations: 2, Verify: true}:   "-T b -B 8192",
	{Size: 1500001, Count: 2, Iterations: 1, Verify: true}: "-T b",
}

// startRstream returns the process, and a function that waits for it to succeed. rstream's
// status does not tell of a failed test, but it prints figures only for one that passed.
func startRstream(t *testing.T, format string, args ...any) (*exec.Cmd, func()) {
	var output strings.Builder
	cmd := exec.CommandContext(must.Context(t), "rstream", strings.Fields(fmt.Sprintf(format, args...))...)
	cmd.Stdout, cmd.Stderr = &output, &output
	must.OK(t, cmd.Start())
	return cmd, func() {
		t.Helper()
		if err := cmd.Wait(); err != nil || !strings.Contains(output.String(), "\ncustom ") {
			t.Fatalf("%v: %v\n%s", cmd, err, &output)
		}
	}
}

func playRstream(t *testing.T, test rstream.Test, conn net.Conn, client bool) {
	defer conn.Close()
	must.OK(t, conn.SetDeadline(time.Now().Add(must.Timeout)))
	_, err := test.Run(conn, client)
	must.OK(t, err)
	if !client {
		return // so that each side is once the first to close
	}
	_, err = conn.Read(make([]byte, 1))
	must.Match(t, err, io.EOF)
}

func dialRstream(t *testing.T, d *rdmatest.Device) (conn net.Conn) {
	must.Eventually(t, "rstream listens", func() bool {
		var err error
		if conn, err = rdmanet.Dial(t.Context(), netip.AddrPortFrom(d.Addr, rstreamPort).String(), nil); !errors.Is(err, syscall.ECONNREFUSED) {
			must.OK(t, err)
		}
		return err == nil
	})
	return conn
}

func acceptRstream(t *testing.T, d *rdmatest.Device, start func()) net.Conn {
	l, err := rdmanet.Listen(t.Context(), netip.AddrPortFrom(d.Addr, rstreamPort).String(), nil)
	must.OK(t, err)
	defer l.Close()
	defer context.AfterFunc(must.Context(t), func() { _ = l.Close() })()
	start()
	return must.Value(l.Accept())
}

func TestRstreamIsOurServer(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		for test, flags := range rstreamTests {
			_, wait := startRstream(t, "-b %s -p %d %s %s", d.Addr, rstreamPort, test.Args(), flags)
			playRstream(t, test, dialRstream(t, d), true)
			wait()
		}
	})
}

func TestRstreamIsOurClient(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		for test, flags := range rstreamTests {
			var wait func()
			playRstream(t, test, acceptRstream(t, d, func() {
				_, wait = startRstream(t, "-s %s -p %d %s %s", d.Addr, rstreamPort, test.Args(), flags)
			}), false)
			wait()
		}
	})
}

// rsockets has no receives to spare, so a writer that used every credit and then closed would fail.
func TestAStoppedRstreamTakesAllThatWeWrite(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		cmd, _ := startRstream(t, "-b %s -p %d -S 64 -T b", d.Addr, rstreamPort)
		defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
		conn := dialRstream(t, d)
		must.OK(t, cmd.Process.Signal(syscall.SIGSTOP))
		var err error
		for err == nil {
			must.OK(t, conn.SetDeadline(time.Now().Add(300*time.Millisecond)))
			_, err = conn.Write(make([]byte, 1))
			time.Sleep(time.Millisecond) // or they would be joined
		}
		must.Match(t, err, os.ErrDeadlineExceeded)
		must.OK(t, errors.Join(conn.(*rdmanet.Conn).CloseWrite(), conn.Close()))
	})
}

func TestAKilledRstreamIsNoEOF(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		cmd, _ := startRstream(t, "-b %s -p %d -S 64 -T b", d.Addr, rstreamPort)
		conn := dialRstream(t, d)
		defer conn.Close()
		_, _ = cmd.Process.Kill(), cmd.Wait()
		must.OK(t, conn.SetDeadline(time.Now().Add(must.Timeout)))
		_, err := conn.Read(make([]byte, 1))
		must.Match(t, err, syscall.ECONNRESET)
	})
}
