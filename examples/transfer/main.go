// Transfer is a one-sided transfer engine, as for model weights or KV caches. Each side
// registers one pool. The client writes half of its pool to the server over several queue
// pairs, reads it back into the other half, and compares.
//
//	transfer -listen :7471      on one host
//	transfer HOST:7471          on the other
//
// Whoever connects can read and write the whole pool, so use it on a network that you trust.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"time"

	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

func main() {
	listen := flag.Bool("listen", false, "serve the pool at the address")
	name := flag.String("device", "", "the RDMA device; by default the first that is usable")
	size := flag.Int("mib", 4, "the size of the pool in MiB, which must fit the limit on locked memory")
	if flag.Parse(); flag.NArg() != 1 || *size < 1 || *size > 1<<20 {
		log.Fatal("usage: transfer [-listen] [-device NAME] [-mib 1 or more] HOST:PORT")
	}
	if err := run(*listen, *name, flag.Arg(0), *size<<20); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(listen bool, name, address string, size int) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	device, err := uverbs.Open(name)
	if err != nil {
		return err
	}
	defer func() { _ = device.Close() }()
	e, err := newEngine(device, make([]byte, size))
	if err != nil {
		return err
	}
	if listen {
		listener, err := rdmacm.Listen(ctx, address, &e.cm)
		if err != nil {
			return err
		}
		return errors.Join(e.serve(ctx, listener), listener.Close())
	}
	began := time.Now()
	if err := e.visit(ctx, address); err != nil {
		return err
	}
	fmt.Printf("wrote %d bytes and read them back in %v\n", size/2, time.Since(began))
	return nil
}

// serve takes one peer after another, and does nothing while they move data.
func (e *engine) serve(ctx context.Context, listener *rdmacm.Listener) error {
	for ctx.Err() == nil {
		p, err := e.accept(ctx, listener)
		if errors.Is(err, uverbs.ErrDeviceRemoved) || errors.Is(err, uverbs.ErrClosed) {
			return err
		}
		if err == nil {
			select {
			case <-p.conns[0].Context().Done():
			case <-ctx.Done():
			}
			err = p.close()
		}
		if err != nil && ctx.Err() == nil {
			log.Print(err)
		}
	}
	return ctx.Err()
}

func (e *engine) visit(ctx context.Context, address string) error {
	pool, half := e.pool.Bytes(), e.pool.Len()/2
	_, _ = rand.Read(pool[:half]) // it never fails
	p, err := e.dial(ctx, address)
	if err != nil {
		return err
	}
	if err = p.run(ctx, transfer{uverbs.OpWrite, 0, 0, half}); err == nil {
		err = p.run(ctx, transfer{uverbs.OpRead, half, 0, half})
	}
	if err == nil && !bytes.Equal(pool[:half], pool[half:]) {
		err = errors.New("other bytes came back")
	}
	return errors.Join(err, p.close())
}
