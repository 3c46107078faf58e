package rdmanet_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestConn(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		l := listen(t, d, nil)
		nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
			if client, err = rdmanet.Dial(t.Context(), l.Addr().String(), nil); err == nil {
				server, err = l.Accept()
			}
			return client, server, func() { _, _ = client.Close(), server.Close() }, err
		})
	})
}

func TestHTTP(t *testing.T) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		for _, version := range []int{1, 2} {
			t.Run(fmt.Sprint(version), func(t *testing.T) { testHTTP(t, listen(t, d, nil), version) })
		}
	})
}

// testHTTP has quick requests beside one that is cancelled. HTTP/2 goes over TLS.
func testHTTP(t *testing.T, l net.Listener, version int) {
	entered, left := make(chan struct{}), make(chan struct{})
	server := &httptest.Server{Listener: l, EnableHTTP2: version == 2, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			close(entered)
			<-r.Context().Done()
			close(left)
		} else if body, err := io.ReadAll(r.Body); err == nil {
			_, _ = w.Write(body)
		}
	})}}
	if version == 2 {
		server.StartTLS()
	} else {
		server.Start()
	}
	defer server.Close()
	client := server.Client()
	transport := client.Transport.(*http.Transport)
	if transport.DialContext = new(rdmanet.Dialer).DialContext; version == 2 {
		transport.TLSClientConfig.ServerName = "example.com" // as the test certificate has it
	}
	echo := func(ctx context.Context, path string, body []byte) error {
		response, err := client.Do(must.Value(http.NewRequestWithContext(ctx, http.MethodPost, server.URL+path, bytes.NewReader(body))))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.ProtoMajor != version {
			return errors.New("the protocol is " + response.Proto)
		}
		return expect(response.Body, body)
	}

	ctx := must.Context(t)
	cancellable, cancel := context.WithCancel(ctx)
	slow := background(func() error { return echo(cancellable, "/slow", nil) })
	select {
	case <-entered:
	case <-ctx.Done():
		t.Fatal(slow())
	}
	var quick []func() error
	for _, size := range []int{1, 5000, 300_000} {
		quick = append(quick, background(func() error {
			return errors.Join(echo(ctx, "/", noise(1, size)), echo(ctx, "/", noise(2, size)))
		}))
	}
	for _, wait := range quick {
		must.OK(t, wait())
	}
	cancel()
	must.Match(t, slow(), context.Canceled)
	<-left
}
