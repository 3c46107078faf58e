package interop

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport/backoff"
	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// In each round of rping the client advertises a buffer, which the server
// reads, and then another, to which the server writes the same text. The server
// answers each advertisement with a message once it is done.
const (
	rpingRounds = 20
	rpingSize   = 5000 // more than one packet
	rpingPort   = 7174
	rpingAdvert = 16 // bytes: address, key and length
)

func TestRpingIsOurServer(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		for _, ip := range rpingAddresses(d) {
			end := newRpingEnd(t)
			wait := end.start("-s", "-v", "-a", ip.String(), "-p", strconv.Itoa(rpingPort))
			end.dial(netip.AddrPortFrom(ip, rpingPort).String())
			source, sink := end.part(2), end.part(3)
			for round := range rpingRounds {
				copy(source, strings.Repeat(fmt.Sprintf("round %02d; ", round), rpingSize)[:rpingSize-1])
				end.advertise(source)
				end.advertise(sink)
				if !bytes.Equal(source, sink) {
					t.Fatalf("round %d came back as %.40q", round, sink)
				}
			}
			end.ok(end.conn.Close())
			if output := wait(); strings.Count(output, "server ping data: round ") != rpingRounds {
				t.Errorf("rping printed %.400q", output)
			}
		}
	})
}

func TestRpingIsOurClient(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		for _, ip := range rpingAddresses(d) {
			end := newRpingEnd(t)
			listener, err := rdmacm.Listen(end.ctx, netip.AddrPortFrom(ip, 0).String(), nil)
			end.ok(err)
			t.Cleanup(func() { end.ok(listener.Close()) })
			// With -V, rping fails unless it gets back what it offered.
			wait := end.start("-c", "-V", "-C", strconv.Itoa(rpingRounds), "-a", ip.String(), "-p", strconv.Itoa(int(listener.Addr().Port())))
			conn, err := listener.Accept(end.ctx)
			end.ok(err)
			params, _ := end.setup(conn)
			end.ok(conn.Accept(end.ctx, params))
			for round := range rpingRounds {
				end.transfer(uverbs.OpRead)
				if want := fmt.Sprintf("rdma-ping-%d: ", round); !bytes.HasPrefix(end.part(2), []byte(want)) {
					t.Fatalf("round %d read %.40q", round, end.part(2))
				}
				end.transfer(uverbs.OpWrite)
			}
			wait()
			select {
			case <-conn.Context().Done():
			case <-end.ctx.Done():
			}
			if cause := context.Cause(conn.Context()); !errors.Is(cause, rdmacm.ErrDisconnected) {
				t.Errorf("the connection ended with %v", cause)
			}
			end.ok(conn.Close())
		}
	})
}

func rpingAddresses(d *rdmatest.Device) []netip.Addr {
	if !d.Addr6.IsValid() {
		return []netip.Addr{d.Addr}
	}
	return []netip.Addr{d.Addr, d.Addr6}
}

// rpingEnd is our side. Its memory has four parts: the message in, the message
// out, and two buffers. Its objects go with the device, when the Conn is closed.
type rpingEnd struct {
	t    *testing.T
	ctx  context.Context
	conn *rdmacm.Conn
	cq   *uverbs.CQ
	qp   *uverbs.QP
	mr   *uverbs.MR
}

func newRpingEnd(t *testing.T) *rpingEnd {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return &rpingEnd{t: t, ctx: ctx}
}

func (e *rpingEnd) ok(err error) {
	e.t.Helper()
	if err != nil {
		e.t.Fatal(err)
	}
}

// start runs rping, and returns a function that waits for it to succeed.
func (e *rpingEnd) start(args ...string) (wait func() string) {
	var output strings.Builder
	cmd := exec.CommandContext(e.ctx, "rping", append(args, "-S", strconv.Itoa(rpingSize))...)
	cmd.Stdout, cmd.Stderr = &output, &output
	e.ok(cmd.Start())
	return func() string {
		if err := cmd.Wait(); err != nil {
			e.t.Fatalf("%v: %v\n%.400s", cmd, err, &output)
		}
		return output.String()
	}
}

// dial tries until rping listens, which it does not announce.
func (e *rpingEnd) dial(address string) {
	var pause backoff.Backoff
	for {
		_, err := rdmacm.Dial(e.ctx, address, nil, e.setup)
		if !errors.Is(err, rdmacm.ErrRefused) {
			e.ok(err)
			return
		}
		e.ok(pause.Wait(e.ctx))
	}
}

func (e *rpingEnd) setup(conn *rdmacm.Conn) (rdmacm.Params, error) {
	e.conn = conn
	e.t.Cleanup(func() { e.ok(conn.Close()) })
	pd, err := conn.Device().AllocPD()
	e.ok(err)
	e.cq, err = conn.Device().CreateCQ(uverbs.CQConfig{})
	e.ok(err)
	e.mr, err = pd.Register(make([]byte, 4*rpingSize), uverbs.LocalWrite|uverbs.RemoteRead|uverbs.RemoteWrite)
	e.ok(err)
	e.qp, err = conn.CreateQP(pd, uverbs.QPConfig{SendCQ: e.cq, SendDepth: 4 * rpingRounds})
	e.ok(err)
	e.postReceive()
	return rdmacm.Params{}, nil
}

func (e *rpingEnd) part(i int) []byte { return e.mr.Bytes()[i*rpingSize:][:rpingSize] }

func (e *rpingEnd) postReceive() {
	_, err := e.qp.PostRecv([]uverbs.RecvWR{{SGEs: []uverbs.SGE{e.mr.SGE(e.part(0))}}})
	e.ok(err)
}

func (e *rpingEnd) post(request uverbs.SendWR, data []byte) {
	request.SGEs = []uverbs.SGE{e.mr.SGE(data)}
	_, err := e.qp.PostSend([]uverbs.SendWR{request})
	e.ok(err)
}

func (e *rpingEnd) await(op uverbs.Opcode) {
	e.t.Helper()
	var done [1]uverbs.Completion
	_, err := e.cq.Wait(e.ctx, done[:])
	e.ok(err)
	e.ok(done[0].Err())
	if done[0].Op != op || op == uverbs.OpRecv && done[0].Len != rpingAdvert {
		e.t.Fatalf("got %+v while waiting for %v", done[0], op)
	}
}

func (e *rpingEnd) advertise(buffer []byte) {
	message := binary.BigEndian.AppendUint64(e.part(1)[:0], e.mr.SGE(buffer).Addr)
	message = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(message, e.mr.RKey()), rpingSize)
	e.post(uverbs.SendWR{Op: uverbs.OpSend}, message)
	e.await(uverbs.OpRecv)
	e.postReceive()
}

func (e *rpingEnd) transfer(op uverbs.Opcode) {
	e.await(uverbs.OpRecv)
	advert := e.part(0)
	request := uverbs.SendWR{Op: op, Flags: uverbs.Signaled, RemoteAddr: binary.BigEndian.Uint64(advert), RKey: binary.BigEndian.Uint32(advert[8:])}
	e.post(request, e.part(2)[:binary.BigEndian.Uint32(advert[12:])])
	e.await(op)
	e.postReceive()
	e.post(uverbs.SendWR{Op: uverbs.OpSend}, e.part(1)[:rpingAdvert])
}
