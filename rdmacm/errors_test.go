package rdmacm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

func TestBadInput(t *testing.T) {
	rdmatest.Simulated(t)
	for _, test := range []struct {
		address string
		config  Config
		want    string
	}{
		{"192.0.2.1", Config{}, "HOST:PORT"},
		{":7", Config{}, "HOST:PORT"},
		{"192.0.2.1:x", Config{}, "0 to 65535"},
		{"[fe80::1]:7", Config{}, "needs its interface"},
		{"[fe80::1%absent0]:7", Config{}, `interface "absent0"`},
		{"not..valid:7", Config{}, "cannot find host"},
		{"192.0.2.1:7", Config{RNRRetries: 7}, "1 to 6"},
		{"192.0.2.1:7", Config{AckTimeout: -1}, "AckTimeout"},
		{"192.0.2.1:7", Config{Source: netip.IPv6Loopback()}, "IP version"},
	} {
		must.Explain(t, newSide(t, Params{}).dial(must.Context(t), test.address, &test.config)(), nil, test.want)
	}
}

func TestErrorsNameCauseAndCure(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		ctx, l := must.Context(t), listenOn(t, anyPort(d.Addr), nil)
		_, err := Listen(ctx, l.Addr().String(), nil)
		must.Explain(t, err, syscall.EADDRINUSE, "choose another")
		_, err = Listen(ctx, "[2001:db8:ffff::1]:0", nil)
		must.Explain(t, err, syscall.EADDRNOTAVAIL, "not an address of this host")

		// Nobody takes this request from the listener.
		err = newSide(t, Params{}).dial(context.Background(), l.Addr().String(), &Config{Timeout: 200 * time.Millisecond})()
		must.Explain(t, err, ErrUnreachable, "did not answer", "4791")
		must.Explain(t, err, context.DeadlineExceeded)

		must.OK(t, l.Close())
		must.Explain(t, newSide(t, Params{}).dial(ctx, l.Addr().String(), nil)(), ErrRefused, "nothing listens", d.Name)
	})
}

func TestRoCEHasNoLoopback(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, host := range []string{"127.0.0.1", "::1"} {
			l := listenOn(t, net.JoinHostPort(host, "0"), nil)
			if onInfiniBand(t, d) {
				join(t, newSide(t, Params{}), newSide(t, Params{}), l, l.Addr().String(), nil)
			} else {
				must.Explain(t, newSide(t, Params{}).dial(must.Context(t), l.Addr().String(), nil)(), uverbs.ErrNoDevice, "loopback")
			}
		}
	})
}

func onInfiniBand(t *testing.T, d *rdmatest.Device) bool {
	device, err := uverbs.Open(d.Name)
	must.OK(t, err)
	defer device.Close()
	port, err := device.Port(1)
	must.OK(t, err)
	return port.LinkLayer == uverbs.InfiniBand
}

func TestLocalFailureIsNoRefusal(t *testing.T) {
	rdmatest.Unprivileged(t, 64<<10, func(t *testing.T, d *rdmatest.Device) {
		s := newSide(t, Params{})
		_, err := Dial(must.Context(t), listenOn(t, anyPort(d.Addr), nil).Addr().String(), nil, func(c *Conn) (Params, error) {
			params, err := s.setup(c)
			if err == nil {
				_, err = s.pd.Register(make([]byte, 1<<20), uverbs.LocalWrite)
			}
			return params, err
		})
		must.Explain(t, err, uverbs.ErrLockedMemory, "64 KiB")
		if errors.Is(err, ErrRefused) {
			t.Errorf("%v blames the peer", err)
		}
		_, err = Listen(must.Context(t), netip.AddrPortFrom(d.Addr, 700).String(), nil)
		must.Explain(t, err, syscall.EACCES, "CAP_NET_BIND_SERVICE")
	})
}

func TestChannelThatWillNotOpen(t *testing.T) {
	d := rdmatest.Simulated(t)
	spy := newSpy(t)
	for errno, cure := range map[syscall.Errno]string{
		syscall.ENOENT: "modprobe rdma_ucm", syscall.EACCES: "chmod", syscall.EPERM: "device plugin",
	} {
		spy.openError = errno
		_, err := Listen(must.Context(t), anyPort(d.Addr), nil)
		must.Explain(t, err, errno, cure, channelPath)
		device, err := uverbs.Open(d.Name)
		must.OK(t, err)
		must.OK(t, device.Close())
	}
}

func TestChangedCredentialsAreExplained(t *testing.T) {
	d := rdmatest.Simulated(t)
	newSpy(t).intercept(func(uint32) (bool, error) { return true, syscall.EACCES })
	_, err := Listen(must.Context(t), anyPort(d.Addr), nil)
	must.Explain(t, err, syscall.EACCES, "drop privileges before")
}

func TestMisuse(t *testing.T) {
	d := rdmatest.Simulated(t)
	ctx, l := must.Context(t), listenOn(t, anyPort(d.Addr), nil)
	_, err := Dial(ctx, l.Addr().String(), nil, nil)
	must.Explain(t, err, nil, "setup is nil")
	_, err = Dial(ctx, l.Addr().String(), nil, func(c *Conn) (Params, error) {
		_, err := c.CreateQP(nil, uverbs.QPConfig{})
		must.Explain(t, err, nil, "protection domain")
		return Params{}, nil
	})
	must.Explain(t, err, errNoQP)

	client, server := connectTo(t, l)
	must.Explain(t, client.Accept(ctx, Params{}), errNotRequest)
	must.Explain(t, server.Reject(nil), errNotRequest)
	_, err = client.CreateQP(client.pd, uverbs.QPConfig{})
	must.Explain(t, err, nil, "already")
	wantDelivery(t, client, server)

	must.OK(t, errors.Join(server.Close(), server.Close(), server.Disconnect()))
	must.Explain(t, server.Accept(ctx, Params{}), uverbs.ErrClosed)
	wantEnd(t, client.Conn, ErrDisconnected)
}

// Whichever command fails, some call reports it, and the leak check finds nothing.
func TestEachCommandFailsInTurn(t *testing.T) {
	d := rdmatest.Simulated(t)
	spy := newSpy(t)
	for n, struck := 0, true; struck; n++ {
		left := n
		spy.intercept(func(command uint32) (bool, error) {
			switch command {
			case abi.RDMA_USER_CM_CMD_DESTROY_ID, abi.RDMA_USER_CM_CMD_DISCONNECT, abi.RDMA_USER_CM_CMD_REJECT:
				return false, nil
			}
			left--
			return left == -1, syscall.ENOMEM
		})
		err := connectOnce(t, d.Addr)
		if struck = left < 0; struck {
			must.Explain(t, err, syscall.ENOMEM)
		} else {
			must.OK(t, err)
		}
	}
}

func connectOnce(t *testing.T, ip netip.Addr) error {
	ctx, cancel := context.WithCancel(must.Context(t))
	defer cancel()
	l, err := Listen(ctx, anyPort(ip), nil)
	if err != nil {
		return err
	}
	var client, server side
	served := background(func() error {
		err := server.serve(ctx, l)
		if err != nil {
			cancel()
		}
		return err
	})
	if err = client.dial(ctx, l.Addr().String(), &Config{Source: ip, TOS: 4, AckTimeout: time.Second})(); err != nil {
		cancel()
	}
	err = errors.Join(err, served())
	must.OK(t, errors.Join(client.close(), server.close(), l.Close()))
	return err
}
