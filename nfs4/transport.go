package nfs4

import (
	"cmp"
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/transport/balance"
	"github.com/verbena-rdma/verbena/internal/transport/hostport"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

func (c *Client) dial(ctx context.Context, address string) (oncrpc.Client, error) {
	port := uint16(rpcrdma.DefaultPort)
	if c.config.TCP {
		port = defaultTCPPort
	}
	host, port, err := hostport.Split(address, port)
	switch {
	case err != nil:
		return nil, err
	case host == "":
		return nil, fmt.Errorf("the address %q names no host", address)
	}
	address, callbacks := hostport.Join(host, port), oncrpc.HandlerFunc(c.serveCallback)
	if c.config.TCP {
		return dialTCP(ctx, address, c.config.Connections, &oncrpc.TCPConfig{ReservedPort: c.config.ReservedPort, Callbacks: callbacks, ReconnectTimeout: c.config.Timeout})
	}
	rdma := c.config.RDMA
	rdma.Callbacks, rdma.ReconnectTimeout = callbacks, cmp.Or(rdma.ReconnectTimeout, c.config.Timeout)
	rdma.Connections = c.config.Connections
	return rpcrdma.Dial(ctx, address, &rdma)
}

// Transport returns the connection, a [*rpcrdma.Client] or an [*oncrpc.TCPClient],
// for its addresses and counters. It still belongs to the client. Of several TCP
// connections it is the first.
func (c *Client) Transport() oncrpc.Client {
	if several, ok := c.rpc.(*tcpClients); ok {
		return several.TCPClient
	}
	return c.rpc
}

// tcpClients gives each call to the connection that has the fewest. A server adds a connection
// to the session at its first call (RFC 8881, section 2.10.3.1).
type tcpClients struct {
	*oncrpc.TCPClient // the first
	all               []*oncrpc.TCPClient
	loads             balance.Loads
}

func dialTCP(ctx context.Context, address string, connections int, config *oncrpc.TCPConfig) (oncrpc.Client, error) {
	t := &tcpClients{loads: balance.New(connections)}
	for i := range connections {
		client, err := oncrpc.DialTCP(ctx, address, config)
		if err != nil {
			_ = t.Close() // the reason for the failure matters more
			return nil, balance.DialError(i, connections, err)
		}
		t.all = append(t.all, client)
		t.TCPClient, address = t.all[0], client.RemoteAddr().String() // the name may stand for several servers
	}
	return t, nil
}

func (t *tcpClients) Call(ctx context.Context, call *oncrpc.Call) error {
	i := t.loads.Take(func(int) bool { return true })
	defer t.loads.Release(i)
	return t.all[i].Call(ctx, call)
}

func (t *tcpClients) Close() (err error) {
	for _, client := range t.all {
		err = cmp.Or(err, client.Close())
	}
	return err
}
