package rdmanet_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestMain(m *testing.M) { rdmatest.Main(m, rdmatest.WithMLX5()) }

func listen(t testing.TB, d *rdmatest.Device, config *rdmanet.Config) net.Listener {
	t.Helper()
	l, err := rdmanet.Listen(t.Context(), netip.AddrPortFrom(d.Addr, 0).String(), config)
	must.OK(t, err)
	t.Cleanup(func() { _ = l.Close() }) // the test may have closed it
	return l
}

func dial(t testing.TB, l net.Listener, config *rdmanet.Config) *rdmanet.Conn {
	t.Helper()
	c, err := rdmanet.Dial(must.Context(t), l.Addr().String(), config)
	must.OK(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c.(*rdmanet.Conn)
}

func accept(t testing.TB, l net.Listener) *rdmanet.Conn {
	t.Helper()
	c, err := l.Accept()
	must.OK(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c.(*rdmanet.Conn)
}

func pair(t testing.TB, d *rdmatest.Device, config *rdmanet.Config) (client, server *rdmanet.Conn) {
	t.Helper()
	l := listen(t, d, config)
	return dial(t, l, config), accept(t, l)
}

func noise(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // it never fails
	return b
}

func errorOf[T any](_ T, err error) error { return err }

// background runs f, and returns a function that waits for its error.
func background(f func() error) func() error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error { return <-done }
}

func transfer(from, to net.Conn, data []byte) error {
	written := background(func() error { return errorOf(from.Write(data)) })
	return errors.Join(expect(to, data), written())
}

func expect(from io.Reader, data []byte) error {
	got := make([]byte, len(data))
	if _, err := io.ReadFull(from, got); err != nil {
		return err
	}
	if !bytes.Equal(got, data) {
		return errors.New("other bytes arrived")
	}
	return nil
}
