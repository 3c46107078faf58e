package rdmanet

import (
	"context"
	"net"

	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/rdmanet/internal/rsocket"
)

// Dial connects to HOST:PORT, and returns a [*Conn]. ctx bounds the dial, and not the
// connection.
func Dial(ctx context.Context, address string, config *Config) (net.Conn, error) {
	c, err := dial(ctx, address, config)
	if err != nil {
		return nil, opError("dial", nil, err)
	}
	return c, nil
}

func dial(ctx context.Context, address string, given *Config) (*Conn, error) {
	config, err := given.withDefaults()
	if err != nil {
		return nil, err
	}
	var c *Conn
	discard := func() {
		if c != nil {
			_ = c.free() // the reason for the failure matters more
			c = nil
		}
	}
	cm, err := rdmacm.Dial(ctx, address, &config.CM, func(cm *rdmacm.Conn) (params rdmacm.Params, err error) {
		c = &Conn{cm: cm}
		params, err = c.prepare(&config, nil)
		params.Undo = discard
		return params, err
	})
	if err != nil {
		discard()
		return nil, err
	}
	peer, err := rsocket.ParseHello(cm.Peer().PrivateData)
	if err != nil {
		discard()
		_ = cm.Close()
		return nil, &rdmacm.OpError{Op: "dial", Address: address, Err: err}
	}
	c.start(peer, &config)
	return c, nil
}

// Dialer has the methods that other packages want for making connections. The zero value
// is ready.
type Dialer struct{ Config Config }

// Dial fits grpc.WithContextDialer.
func (d *Dialer) Dial(ctx context.Context, address string) (net.Conn, error) {
	return Dial(ctx, address, &d.Config)
}

// DialContext fits http.Transport.DialContext. The network is "rdma" or, as such callers
// say, "tcp". Either way the connection is RDMA.
func (d *Dialer) DialContext(ctx context.Context, name, address string) (net.Conn, error) {
	if name != network && name != "tcp" {
		return nil, opError("dial", nil, net.UnknownNetworkError(name))
	}
	return d.Dial(ctx, address)
}
