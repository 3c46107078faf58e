package interop

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// What rdma-core's ping-pong programs assume of their peer.
const (
	pingpongMTU     = 1024
	pingpongQKey    = 0x11111111
	pingpongFiller  = 0x7b
	pingpongAddress = "0000:000000:000000:00000000000000000000000000000000\x00"
	pingpongDone    = "done\x00"
)

const pingpongRounds = 200

func TestVerbsAgainstPingpong(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		for _, tool := range []pingpongTool{{"ibv_rc_pingpong", uverbs.RC, 5000, 0}, {"ibv_ud_pingpong", uverbs.UD, 1000, uverbs.GRHSize}} {
			for _, role := range []string{"client", "server"} {
				for family, addr := range map[string]netip.Addr{"IPv4": d.Addr, "IPv6": d.Addr6} {
					t.Run(tool.name+" as "+role+" over "+family, func(t *testing.T) { tool.play(t, d, addr, role == "server") })
				}
			}
		}
	})
}

type pingpongTool struct {
	name         string
	qpType       uverbs.QPType
	size, header int
}

// pingpongEnd is our side.
type pingpongEnd struct {
	*testing.T
	pingpongTool
	ctx           context.Context
	cq            *uverbs.CQ
	qp            *uverbs.QP
	mr            *uverbs.MR
	inbox, outbox []byte
	to            *uverbs.Destination
}

func (e *pingpongEnd) ok(err error) {
	e.Helper()
	if err != nil {
		e.Fatal(err)
	}
}

func (tool pingpongTool) play(t *testing.T, d *rdmatest.Device, addr netip.Addr, toolServes bool) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	e := &pingpongEnd{T: t, pingpongTool: tool, ctx: ctx}
	device, err := uverbs.Open(d.Name)
	e.ok(err)
	defer func() { e.ok(device.Close()) }()
	ours := e.prepare(device, addr)
	gid, err := device.GIDFor(addr)
	e.ok(err)

	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(d.Addr, 0)))
	e.ok(err)
	defer func() { _ = listener.Close() }()
	// With -e it sleeps, which leaves rxe's workers a processor.
	command := exec.CommandContext(ctx, tool.name, "-e", "-d", d.Name, "-g", strconv.Itoa(gid.Index), "-s", strconv.Itoa(tool.size),
		"-n", strconv.Itoa(pingpongRounds), "-p", strconv.Itoa(listener.Addr().(*net.TCPAddr).Port))
	var output bytes.Buffer
	command.Stdout, command.Stderr = &output, &output
	if toolServes {
		e.ok(listener.Close())
	} else {
		command.Args = append(command.Args, d.Addr.String())
	}
	e.ok(command.Start())
	defer func() {
		if t.Failed() {
			cancel()
		}
		if err := command.Wait(); err != nil || !strings.Contains(output.String(), fmt.Sprint(pingpongRounds, " iters")) {
			t.Errorf("%s: %v\n%s", tool.name, err, &output)
		}
	}()
	if toolServes {
		e.meetServer(listener.Addr().String(), ours)
	} else {
		e.meetClient(listener, ours)
	}
	e.rally(toolServes)
}

func (e *pingpongEnd) prepare(device *uverbs.Device, addr netip.Addr) uverbs.Endpoint {
	pd, err := device.AllocPD()
	e.ok(err)
	memory := make([]byte, e.header+2*e.size)
	e.outbox, e.inbox = memory[:e.size], memory[e.size:]
	e.mr, err = pd.Register(memory, uverbs.LocalWrite)
	e.ok(err)
	e.cq, err = device.CreateCQ(uverbs.CQConfig{})
	e.ok(err)
	e.qp, err = pd.CreateQP(uverbs.QPConfig{Type: e.qpType, SendCQ: e.cq, SignalAll: true})
	e.ok(err)
	ours, err := e.qp.Init(&uverbs.InitConfig{Peer: addr, QKey: pingpongQKey})
	e.ok(err)
	e.postReceive()
	return ours
}

func (e *pingpongEnd) meetServer(address string, ours uverbs.Endpoint) {
	var retry backoff.Backoff
	conn, err := net.Dial("tcp", address)
	for err != nil {
		e.ok(retry.Wait(e.ctx))
		conn, err = net.Dial("tcp", address)
	}
	defer func() { e.ok(conn.Close()) }()
	e.tell(conn, ours)
	e.hearAndConnect(conn)
	_, err = io.WriteString(conn, pingpongDone)
	e.ok(err)
}

func (e *pingpongEnd) meetClient(listener *net.TCPListener, ours uverbs.Endpoint) {
	deadline, _ := e.ctx.Deadline()
	e.ok(listener.SetDeadline(deadline))
	conn, err := listener.Accept()
	e.ok(err)
	defer func() { e.ok(conn.Close()) }()
	e.hearAndConnect(conn)
	e.tell(conn, ours)
	_, err = io.ReadFull(conn, make([]byte, len(pingpongDone)))
	e.ok(err)
}

func (e *pingpongEnd) tell(conn net.Conn, ours uverbs.Endpoint) {
	_, err := fmt.Fprintf(conn, "%04x:%06x:%06x:%x\x00", ours.LID, ours.QPNum, ours.PSN, ours.GID.As16())
	e.ok(err)
}

func (e *pingpongEnd) hearAndConnect(conn net.Conn) {
	message := make([]byte, len(pingpongAddress))
	_, err := io.ReadFull(conn, message)
	e.ok(err)
	theirs := uverbs.Endpoint{MTU: pingpongMTU, Reads: 1}
	var gidText string
	_, err = fmt.Sscanf(string(message), "%x:%x:%x:%32s", &theirs.LID, &theirs.QPNum, &theirs.PSN, &gidText)
	gid, hexErr := hex.DecodeString(gidText)
	e.ok(errors.Join(err, hexErr))
	theirs.GID, _ = netip.AddrFromSlice(gid)
	if e.qpType == uverbs.RC {
		e.ok(e.qp.Connect(theirs))
		return
	}
	path, err := e.qp.PathTo(theirs)
	e.ok(err)
	ah, err := e.qp.PD().CreateAH(path)
	e.ok(err)
	e.to = ah.Destination(theirs.QPNum, pingpongQKey)
}

func (e *pingpongEnd) postReceive() {
	_, err := e.qp.PostRecv([]uverbs.RecvWR{{SGEs: []uverbs.SGE{e.mr.SGE(e.inbox)}}})
	e.ok(err)
}

// rally relies on the tools' sending from the buffer that they receive into, so
// that each of their messages repeats our last.
func (e *pingpongEnd) rally(weBegin bool) {
	copy(e.outbox, bytes.Repeat([]byte{pingpongFiller}, e.size))
	if !weBegin {
		e.await(1)
	}
	for round := range pingpongRounds {
		if want, got := e.outbox, e.inbox[e.header:]; (round > 0 || !weBegin) && !bytes.Equal(got, want) {
			e.Fatalf("before round %d: received %.16x, want %.16x", round, got, want)
		}
		for i := range e.outbox {
			e.outbox[i] = byte(round + i*7)
		}
		_, err := e.qp.PostSend([]uverbs.SendWR{{SGEs: []uverbs.SGE{e.mr.SGE(e.outbox)}, To: e.to}})
		e.ok(err)
		if !weBegin && round == pingpongRounds-1 {
			e.await(1)
		} else {
			e.await(2)
		}
	}
}

func (e *pingpongEnd) await(completions int) {
	var c [1]uverbs.Completion
	for range completions {
		_, err := e.cq.Wait(e.ctx, c[:])
		e.ok(errors.Join(err, c[0].Err()))
		if c[0].Op == uverbs.OpRecv {
			if int(c[0].Len) != len(e.inbox) {
				e.Fatalf("received %d bytes, want %d", c[0].Len, len(e.inbox))
			}
			e.postReceive()
		}
	}
}
