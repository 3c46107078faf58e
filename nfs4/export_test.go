package nfs4

import (
	"context"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// DialThrough is Dial on a transport that the test has made.
func DialThrough(ctx context.Context, transport oncrpc.Client, config *Config) (*Client, error) {
	c, err := newClient(config)
	if err != nil {
		return nil, err
	}
	c.rpc = transport
	if err := c.start(ctx); err != nil {
		_ = c.Close()
		return nil, err
	}
	c.spawn(c.keepAlive)
	return c, nil
}

// Held returns the spare buffers and the uncommitted bytes that are in use, and the
// files that have a write log.
func (c *Client) Held() (buffers, bytes, files int) {
	_ = c.written.each(func(*writeLog) error { files++; return nil })
	return c.config.Depth - int(c.buffers.spare.left.Load()), c.config.MaxUncommitted - int(c.buffers.uncommitted.left.Load()), files
}
