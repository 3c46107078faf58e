package main

import (
	"context"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// client is safe for concurrent use, and reconnects by itself.
type client struct {
	rpc     oncrpc.Client
	timeout time.Duration // of each call, with any wait for a server that restarts
}

func dial(ctx context.Context, address string, timeout time.Duration) (*client, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	rpc, err := rpcrdma.Dial(ctx, address, nil)
	if err != nil {
		return nil, err
	}
	return &client{rpc: rpc, timeout: timeout}, nil
}

func (c *client) Close() error { return c.rpc.Close() }

// Put stores value. It is not Idempotent, since a second run could undo another's Put.
func (c *client) Put(ctx context.Context, key string, value []byte) error {
	if len(value) > maxValue {
		return fmt.Errorf("put %q: %w: the most is %d bytes", key, errTooLarge, maxValue)
	}
	call := newCall(procPut, key)
	call.Args.Bulk(value) // the server reads it from here
	if err := c.do(ctx, call); err != nil {
		return fmt.Errorf("put %q of %d bytes: %w", key, len(value), err)
	}
	return nil
}

// Get returns the part of buffer that holds the value.
func (c *client) Get(ctx context.Context, key string, buffer []byte) ([]byte, error) {
	call := newCall(procGet, key)
	call.Args.Uint64(uint64(len(buffer)))
	call.Buffers = [][]byte{buffer} // the server writes it here
	call.Idempotent = true          // so it is sent again even after a crash
	if err := c.do(ctx, call); err != nil {
		return nil, fmt.Errorf("get %q: %w", key, err)
	}
	value := call.Results.Bulk()
	return value, call.Results.Err()
}

// Delete removes a value.
func (c *client) Delete(ctx context.Context, key string) error {
	if err := c.do(ctx, newCall(procDelete, key)); err != nil {
		return fmt.Errorf("delete %q: %w", key, err)
	}
	return nil
}

func newCall(procedure uint32, key string) *oncrpc.Call {
	call := &oncrpc.Call{Program: program, Version: version, Procedure: procedure}
	call.Args.String(key)
	return call
}

// do makes a call and reads its status. Even when the deadline passes, the call's
// buffers are out of the server's reach on return.
func (c *client) do(ctx context.Context, call *oncrpc.Call) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	if err := c.rpc.Call(ctx, call); err != nil {
		return err
	}
	switch status := call.Results.Uint32(); status {
	case statusOK:
		return call.Results.Err()
	case statusNotFound:
		return errNotFound
	case statusTooLarge:
		return errTooLarge
	default:
		return fmt.Errorf("unknown status %d", status)
	}
}
