//go:build linux

package main

import (
	"bufio"
	"encoding/xml"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestSelfTestSaysWhereItRuns(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		stdout := succeeds(t, selfTest(t, d, "-c 200 -t 2"), "device "+d.Name, "GID "+d.Addr.String(), "MTU ", "400 calls, 0 errors", "calls/s", "p99.9", "█")
		if first, _, _ := strings.Cut(stdout, "\n"); strings.Contains(first, "simulated adapter") != d.Simulated || !strings.Contains(first, "self-test") {
			t.Errorf("the first line is %q", first)
		}
		for _, args := range []string{"--poll SPIN", "--poll sleep --depth 8", "--rate 2000 --tos 104"} {
			if o := measures(t, selfTest(t, d, "-c 100", args), 100); o.Device != d.Name || o.Simulated != d.Simulated {
				t.Errorf("%+v", o)
			}
		}
	})
}

func TestBadCommandLines(t *testing.T) {
	for args, phrase := range map[string]string{
		"--bogus": "unknown flag", "-c 0": "at least 1", "-t 2000": "1 to 1024", "--depth 0": "--depth", "--rate NaN": "--rate",
		"--op fly": "null, echo, read, write", "--size 17M": "16 MiB", "--size 9..1": "rising", "--size 0..1M": "--sweep",
		"--op null --size 1": "no size", "--op read -m 1": "only with --op null", "--size 16M --depth 1000": "4 GiB",
		"--timeout soon": "such as", "--warmup few": "calls such as", "--plot a.png": ".svg", "--source here": "IP address",
		"tcp": "host is missing", "2049": "host is missing", "udp localhost": "neither rdma nor tcp", "tcp localhost:99999": "65535", "tcp localhost:1 -p 2": "only one",
		"tcp localhost --poll spin": "only over RDMA", "localhost --simulate": "self-test", "rxe": "rxe add NETDEV", "rxe add": "too few",
	} {
		fails(t, rpcping(t, args), cli.ExitUsage, phrase, "--help")
	}
}

func TestTCP(t *testing.T) {
	address := startServer(t, rpcping(t, "serve tcp 127.0.0.1:0"), "tcp")
	host, port, err := net.SplitHostPort(address)
	must.OK(t, err)
	if o := measures(t, rpcping(t, "TCP", host, "-p", port, "-c 50 -t 3 -m 0x20000001 -v 77"), 150); o.Version != 77 || o.Device != "" {
		t.Errorf("%+v", o)
	}
	for _, op := range []string{"echo", "read", "write"} {
		measures(t, rpcping(t, "tcp", address, "--verify -c 3 --depth 2 --size 0 --size 4093 --size 16M --op", op), 9)
	}
	fails(t, rpcping(t, "serve tcp", address), cli.ExitFailure, "in use", "--port")
	stdout := fails(t, rpcping(t, "tcp", address, "-x 9 --json"), cli.ExitFailure, "procedure", "--procedure")
	if o := parse(t, stdout); o.Errors != 1 || o.Calls != 0 || o.Error == "" {
		t.Errorf("%+v", o)
	}
}

func TestPeersThatDoNotAnswer(t *testing.T) {
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	must.OK(t, err)
	address := silent.Addr().String()
	fails(t, rpcping(t, "tcp", address, "--timeout 1"), cli.ExitFailure, "no reply within 1s", "raise --timeout")
	fails(t, rpcping(t, "tcp", address, "--timeout 1 -v 3 --depth 4"), cli.ExitFailure, "no reply within 1s")
	must.OK(t, silent.Close())
	fails(t, rpcping(t, "tcp", address), cli.ExitFailure, "refused", "start the server")
	// No resolver is asked about a name of this form.
	for _, transport := range []string{rdma, tcp} {
		fails(t, rpcping(t, transport, "no..host"), cli.ExitFailure, "no such host", "check the name")
	}
}

func TestTrace(t *testing.T) {
	_, stderr := finish(t, rpcping(t, "--simulate --op read --size 64k -c 1 --trace"), 0)
	wantPhrases(t, strings.ToLower(stderr), "connected", "chunk", "xid=")
}

func TestPlot(t *testing.T) {
	path := filepath.Join(t.TempDir(), "plot.SVG")
	failing := "tcp no..host --plot " + path
	fails(t, rpcping(t, failing), cli.ExitFailure)
	if _, err := os.Stat(path); err == nil {
		t.Error("a run with no results left a file")
	}
	for args, lines := range map[string]int{"": 1, "--sweep --op write": 3} {
		succeeds(t, rpcping(t, "--simulate -c 20 --plot", path, args))
		fails(t, rpcping(t, failing), cli.ExitFailure)
		svg, err := os.ReadFile(path)
		must.OK(t, err)
		var document struct {
			Lines []struct{} `xml:"polyline"`
		}
		if must.OK(t, xml.Unmarshal(svg, &document)); len(document.Lines) != lines {
			t.Errorf("%q drew %d lines", args, len(document.Lines))
		}
		wantPhrases(t, string(svg), "software cost only")
	}
	if stdout := fails(t, rpcping(t, "--simulate --plot", path+"/a.svg"), cli.ExitFailure, "can be written"); stdout != "" {
		t.Errorf("the run began:\n%s", stdout)
	}
}

func openTerminal(t *testing.T) (screen, terminal *os.File) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, screen.Close()) })
	must.OK(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN)
	must.OK(t, err)
	terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	must.OK(t, err)
	return screen, terminal
}

func TestProgressAndInterrupt(t *testing.T) {
	screen, terminal := openTerminal(t)
	var stdout strings.Builder
	cmd := rpcping(t, "--simulate --duration 1m --op read --size 64k --depth 4")
	cmd.Stdout, cmd.Stderr = &stdout, terminal
	must.OK(t, cmd.Start())
	must.OK(t, terminal.Close())
	shown := bufio.NewReader(screen)
	for line := ""; !strings.Contains(line, "calls/s"); {
		var err error
		line, err = shown.ReadString('%')
		must.OK(t, err)
	}
	must.OK(t, cmd.Process.Signal(os.Interrupt))
	_, _ = io.Copy(io.Discard, shown) // ends with EIO when the process does
	must.OK(t, cmd.Wait())
	wantPhrases(t, stdout.String(), " 0 errors", "MB/s (interrupted)", "p50")
}

func TestVersionAndCompletion(t *testing.T) {
	succeeds(t, rpcping(t, "version"), "rpcping ", " linux/")
	succeeds(t, rpcping(t, "--version"), "rpcping ")
	succeeds(t, rpcping(t, "completion bash"), "__start_rpcping")
	succeeds(t, rpcping(t, "__complete --register p"), "per-call")
	succeeds(t, rpcping(t, "__complete r"), "rdma", "rxe")
}

func TestNumbersInPrint(t *testing.T) {
	for _, test := range [][2]string{
		{span(999), "999 ns"}, {span(1000), "1.00 µs"}, {span(9996), "10.0 µs"}, {span(999_600), "1.00 ms"}, {span(3600e9), "3,600 s"},
		{figure(0), "0"}, {figure(0.0123), "0.0123"}, {figure(99.97), "100"}, {counted(1, "call"), "1 call"}, {counted(0, "error"), "0 errors"},
	} {
		if test[0] != test[1] {
			t.Errorf("got %s; want %s", test[0], test[1])
		}
	}
}

func TestSpellingsOfSizesCountsAndTransports(t *testing.T) {
	address := startServer(t, rpcping(t, "serve --tcp 127.0.0.1:0"), "tcp")
	if o := measures(t, rpcping(t, "--tcp", address, "--size 1k,4K,10..11 -c 0.1k --warmup 0.01k"), 400); o.Sweep[3].Size != 4096 {
		t.Errorf("the sizes are %+v", o.Sweep)
	}
	for args, phrase := range map[string]string{
		"--size 4,096": "one size or several", "--size 1,5M": "one size or several", "-c 1.5": "whole number", "--depth many": "whole number",
		"--tos 300": "out of range", "--rate fast": "write a number", "--json=maybe": "true or false", "-p -1": "out of range",
	} {
		if _, stderr := finish(t, rpcping(t, address, args), cli.ExitUsage); !strings.Contains(stderr, phrase) || strings.Contains(stderr, "strconv") {
			t.Errorf("%s gave %q", args, stderr)
		}
	}
}

func TestThePlotIsWrittenThoughNobodyReadsTheText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "plot.svg")
	cmd := rpcping(t, "--simulate -c 10 --plot", path)
	must.OK(t, must.Value(cmd.StdoutPipe()).Close())
	must.OK(t, cmd.Run())
	wantPhrases(t, string(must.Value(os.ReadFile(path))), "<polyline")
}

func TestBothTransportsToNFSDInOnePlot(t *testing.T) {
	server, path := rdmatest.NFS(t), filepath.Join(t.TempDir(), "plot.svg")
	host := server.Device.Addr.String()
	succeeds(t, rpcping(t, "--rdma --tcp -c 10 --plot", path, host), "rdma "+host+":20049", "tcp "+host+":2049")
	wantPhrases(t, string(must.Value(os.ReadFile(path))), "— rdma", "— tcp")
	fails(t, rpcping(t, "--tcp -p 20049", host), cli.ExitFailure, "refused")
}
