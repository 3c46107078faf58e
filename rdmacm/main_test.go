package rdmacm

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

// waitLimit bounds a wait that only a fault would make long.
const waitLimit = 30 * time.Second

func wantEnd(t testing.TB, c *Conn, cause error, phrases ...string) {
	t.Helper()
	select {
	case <-c.Context().Done():
		must.Explain(t, context.Cause(c.Context()), cause, phrases...)
	case <-time.After(waitLimit):
		t.Fatalf("the connection did not end with %v", cause)
	}
}

// side is one end of a connection, with one receive posted into its memory.
type side struct {
	*Conn
	params Params
	pd     *uverbs.PD
	cq     *uverbs.CQ
	mr     *uverbs.MR
	qp     *uverbs.QP
}

const messageSize = 64

func (s *side) setup(c *Conn) (params Params, err error) {
	s.Conn = c
	if s.pd, err = c.Device().AllocPD(); err != nil {
		return params, err
	}
	if s.cq, err = c.Device().CreateCQ(uverbs.CQConfig{}); err != nil {
		return params, err
	}
	if s.mr, err = s.pd.Register(make([]byte, 16*messageSize), uverbs.LocalWrite|uverbs.RemoteRead|uverbs.RemoteWrite); err != nil {
		return params, err
	}
	if s.qp, err = c.CreateQP(s.pd, uverbs.QPConfig{SendCQ: s.cq, SendDepth: 16, RecvDepth: 1, SignalAll: true}); err != nil {
		return params, err
	}
	_, err = s.qp.PostRecv([]uverbs.RecvWR{{SGEs: s.message(0)}})
	return s.params, err
}

func (s *side) bytes(i int) []byte         { return s.mr.Bytes()[i*messageSize:][:messageSize] }
func (s *side) message(i int) []uverbs.SGE { return []uverbs.SGE{s.mr.SGE(s.bytes(i))} }

// close closes as much as setup made.
func (s *side) close() (err error) {
	if s.qp != nil {
		err = s.qp.Close()
	}
	if s.mr != nil {
		err = errors.Join(err, s.mr.Close())
	}
	if s.cq != nil {
		err = errors.Join(err, s.cq.Close())
	}
	if s.pd != nil {
		err = errors.Join(err, s.pd.Close())
	}
	if s.Conn != nil {
		err = errors.Join(err, s.Close())
	}
	*s = side{}
	return err
}

func newSide(t testing.TB, params Params) *side {
	s := &side{params: params}
	t.Cleanup(func() { must.OK(t, s.close()) })
	return s
}

func (s *side) next(t testing.TB) uverbs.Completion {
	t.Helper()
	var completion [1]uverbs.Completion
	_, err := s.cq.Wait(must.Context(t), completion[:])
	must.OK(t, err)
	return completion[0]
}

func (s *side) post(t testing.TB, request uverbs.SendWR) {
	t.Helper()
	_, err := s.qp.PostSend([]uverbs.SendWR{request})
	must.OK(t, err)
}

func (s *side) succeeds(t testing.TB) {
	t.Helper()
	completion := s.next(t)
	must.OK(t, completion.Err())
}

func (s *side) attr(t testing.TB) uverbs.QPAttr {
	t.Helper()
	attr, err := s.qp.Query()
	must.OK(t, err)
	return attr
}

func anyPort(ip netip.Addr) string { return netip.AddrPortFrom(ip, 0).String() }

func listenOn(t testing.TB, address string, config *Config) *Listener {
	t.Helper()
	l, err := Listen(must.Context(t), address, config)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, l.Close()) })
	return l
}

// background runs f, and returns a function that waits for its error.
func background(f func() error) func() error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error { return <-done }
}

func (s *side) dial(ctx context.Context, address string, config *Config) func() error {
	return background(func() error {
		_, err := Dial(ctx, address, config, s.setup)
		return err
	})
}

// take makes s ready to accept the listener's next request.
func (s *side) take(ctx context.Context, l *Listener) error {
	c, err := l.Accept(ctx)
	if err == nil {
		_, err = s.setup(c)
	}
	return err
}

func (s *side) serve(ctx context.Context, l *Listener) error {
	if err := s.take(ctx, l); err != nil {
		return err
	}
	return s.Accept(ctx, s.params)
}

func join(t testing.TB, client, server *side, l *Listener, address string, config *Config) {
	t.Helper()
	ctx := must.Context(t)
	dialled := client.dial(ctx, address, config)
	must.OK(t, errors.Join(server.serve(ctx, l), dialled()))
}

// connectTo returns both ends of a default connection through l.
func connectTo(t testing.TB, l *Listener) (client, server *side) {
	t.Helper()
	client, server = newSide(t, Params{}), newSide(t, Params{})
	join(t, client, server, l, l.Addr().String(), nil)
	return client, server
}

func wantDelivery(t testing.TB, from, to *side) {
	t.Helper()
	const text = "hello"
	copy(from.bytes(1), text)
	from.post(t, uverbs.SendWR{Op: uverbs.OpSend, SGEs: from.message(1)})
	from.succeeds(t)
	to.succeeds(t)
	if got := string(to.bytes(0)[:len(text)]); got != text {
		t.Errorf("%q arrived as %q", text, got)
	}
}
