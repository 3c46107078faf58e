package rpcrdma_test

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	testProgram = 0x20000777

	procNull = 0
	// procMirror returns its arguments: bulk items, with plain data before,
	// between and after them.
	procMirror = 1
	// procGated is procMirror once the test has opened the gate.
	procGated = 2
	// procRaw returns the bytes of its arguments as one plain item.
	procRaw = 3
)

func mirror(request *oncrpc.Request, reply *oncrpc.Reply) {
	count := request.Args.Count(4)
	reply.Uint32(uint32(count))
	for range count {
		reply.Opaque(request.Args.Opaque())
		reply.Bulk(request.Args.Bulk())
	}
	reply.Opaque(request.Args.Opaque())
}

// program is the handler of most tests.
type program struct {
	runs    atomic.Int64
	entered chan oncrpc.Peer
	gate    chan struct{}
	open    func()
}

func newProgram(t testing.TB) *program {
	p := &program{entered: make(chan oncrpc.Peer, 1024), gate: make(chan struct{})}
	p.open = sync.OnceFunc(func() { close(p.gate) })
	t.Cleanup(p.open)
	return p
}

func (p *program) ServeRPC(ctx context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	p.runs.Add(1)
	switch request.Procedure {
	case procNull:
	case procGated:
		p.entered <- request.Peer
		select {
		case <-p.gate:
		case <-ctx.Done():
			return ctx.Err()
		}
		mirror(request, reply)
	case procMirror:
		mirror(request, reply)
	case procRaw:
		reply.Opaque(request.Args.Rest())
	default:
		return oncrpc.ErrProcedureUnavailable
	}
	return nil
}

func nullCall() *oncrpc.Call { return &oncrpc.Call{Program: testProgram, Version: 1} }

func idempotent(call *oncrpc.Call) *oncrpc.Call {
	call.Idempotent = true
	return call
}

// mirrorCall is a call to procMirror that knows its answer.
type mirrorCall struct {
	oncrpc.Call
	plain, items [][]byte
	guarded      [][]byte // each of Buffers, with canaries on both sides
}

const (
	canaryLen  = 61
	canaryByte = 0xc5
)

// newMirrorCall takes the sizes of the plain data and the bulk items in turn,
// the first and last being plain.
func newMirrorCall(alloc func(int) []byte, seed int, sizes ...int) *mirrorCall {
	m := &mirrorCall{Call: oncrpc.Call{Program: testProgram, Version: 1, Procedure: procMirror}}
	m.Tag = m
	m.Args.Uint32(uint32(len(sizes) / 2))
	for i, size := range sizes {
		data := noise(seed*64+i, size)
		if i%2 == 0 {
			m.plain = append(m.plain, data)
			m.Args.Opaque(data)
			continue
		}
		m.items = append(m.items, data)
		m.Args.Bulk(append(alloc(size)[:0], data...))
		guarded := alloc(size + 2*canaryLen)
		for i := range guarded {
			guarded[i] = canaryByte
		}
		m.guarded, m.Buffers = append(m.guarded, guarded), append(m.Buffers, guarded[canaryLen:][:size])
	}
	m.MaxResults = len(m.Args.Bytes())
	return m
}

func heap(n int) []byte { return make([]byte, n) }

func (m *mirrorCall) gated() *mirrorCall {
	m.Procedure = procGated
	return m
}

// failer is what both testing.T and rapid.T can do.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func (m *mirrorCall) verify(t failer) {
	t.Helper()
	if m.Err != nil {
		t.Fatalf("the call failed: %v", m.Err)
	}
	count := m.Results.Uint32()
	for i, plain := range m.plain {
		if got := m.Results.Opaque(); !bytes.Equal(got, plain) {
			t.Fatalf("plain data %d of %d bytes came back as %d other bytes (%v)", i, len(plain), len(got), m.Results.Err())
		}
		if i == len(m.items) {
			break
		}
		if got := m.Results.Bulk(); !bytes.Equal(got, m.items[i]) || !bytes.Equal(m.Buffers[i], m.items[i]) {
			t.Fatalf("item %d of %d bytes came back as %d other bytes (%v)", i, len(m.items[i]), len(got), m.Results.Err())
		}
		canary := bytes.Repeat([]byte{canaryByte}, canaryLen)
		if !bytes.HasPrefix(m.guarded[i], canary) || !bytes.HasSuffix(m.guarded[i], canary) {
			t.Fatalf("item %d of %d bytes overran its buffer", i, len(m.items[i]))
		}
	}
	if int(count) != len(m.items) || m.Results.Err() != nil || len(m.Results.Rest()) != 0 {
		t.Fatalf("the results hold %d items and %d bytes more: %v", count, len(m.Results.Rest()), m.Results.Err())
	}
}

func (m *mirrorCall) roundTrip(ctx context.Context, t failer, client oncrpc.Client) {
	t.Helper()
	_ = client.Call(ctx, &m.Call)
	m.verify(t)
}
