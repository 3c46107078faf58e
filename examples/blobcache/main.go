// Blobcache is a cache of blobs in memory, served over RDMA, and its client.
//
//	blobcache serve 192.0.2.1
//	blobcache put 192.0.2.1 logo < logo.png
//	blobcache get 192.0.2.1 logo > copy.png
//
// Whoever reaches the address can read and change every value.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"
)

const usage = `usage: blobcache [flags] serve ADDR
       blobcache [flags] put ADDR KEY < FILE
       blobcache [flags] get ADDR KEY > FILE
       blobcache [flags] delete ADDR KEY`

func main() {
	capacity := flag.Int("capacity", 64<<20, "the `bytes` that the server keeps")
	metrics := flag.String("metrics", "127.0.0.1:9464", "the TCP `address` of the server's /metrics")
	timeout := flag.Duration("timeout", 5*time.Second, "the deadline of a call")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, usage)
		flag.PrintDefaults()
	}
	flag.Parse()

	var err error
	switch command := flag.Arg(0); {
	case command == "serve" && flag.NArg() == 2:
		err = runServer(flag.Arg(1), *metrics, *capacity)
	case (command == "put" || command == "get" || command == "delete") && flag.NArg() == 3:
		err = runClient(command, flag.Arg(1), flag.Arg(2), *timeout, os.Stdin, os.Stdout)
	default:
		flag.Usage()
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "blobcache:", err)
		os.Exit(1)
	}
}

func runServer(address, metricsAddress string, capacity int) error {
	if capacity <= 0 {
		return errors.New("-capacity must be positive")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	metrics, err := net.Listen("tcp", metricsAddress)
	if err != nil {
		return fmt.Errorf("-metrics: %w", err)
	}
	defer metrics.Close()
	blobs := newStore(capacity)
	defer blobs.arena.Close()
	server, err := listen(ctx, address, blobs)
	if err != nil {
		return err
	}
	slog.Info("serving", "rdma", server.Addr(), "metrics", metrics.Addr())
	return serve(ctx, server, metrics)
}

func runClient(command, address, key string, timeout time.Duration, in io.Reader, out io.Writer) error {
	ctx := context.Background()
	c, err := dial(ctx, address, timeout)
	if err != nil {
		return err
	}
	defer c.Close()

	switch command {
	case "put":
		value, err := io.ReadAll(io.LimitReader(in, maxValue+1)) // one more shows an excess
		if err != nil {
			return err
		}
		return c.Put(ctx, key, value)
	case "get":
		value, err := c.Get(ctx, key, make([]byte, maxValue))
		if err != nil {
			return err
		}
		_, err = out.Write(value)
		return err
	default:
		return c.Delete(ctx, key)
	}
}
