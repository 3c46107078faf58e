package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/nfs4"
)

// discarding is a client that takes a response at once.
type discarding struct{ *httptest.ResponseRecorder }

func (discarding) Write(p []byte) (int, error) { return len(p), nil }

func compareReadAhead(compare func(comparison) error) error {
	const name, size = "served.bin", 50_000_000
	if err := os.WriteFile(guest.Export+"/"+name, make([]byte, size), 0o644); err != nil {
		return err
	}
	client, err := nfs4.Dial(context.Background(), guestHost, nil)
	if err != nil {
		return err
	}
	defer client.Close()
	files := client.FS(context.Background())
	rate := func(read func() error) measurement {
		return func() (float64, error) {
			runtime.GC()
			start := time.Now()
			err := read()
			return size / 1e6 / time.Since(start).Seconds(), err
		}
	}
	serve := func() error {
		w := discarding{httptest.NewRecorder()}
		if http.FileServerFS(files).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/"+name, nil)); w.Code != http.StatusOK {
			return errors.New(http.StatusText(w.Code))
		}
		return nil
	}
	readAll := func() error {
		file, err := files.Open(name)
		if err != nil {
			return err
		}
		_, err = io.ReadAll(file)
		return errors.Join(err, file.Close())
	}
	return compareAll(compare,
		comparison{name: "http.FileServer", unit: "MB/s", rate: true, operations: size / 1e6, ours: rate(serve), peers: []peer{
			{"our Get", rate(func() error { return files.Get(name, io.Discard) }), 0.8}}},
		comparison{name: "io.ReadAll", unit: "MB/s", rate: true, operations: size / 1e6, ours: rate(readAll), peers: []peer{
			{"our Get, into memory", rate(func() error { return files.Get(name, new(bytes.Buffer)) }), 0.8}}})
}
