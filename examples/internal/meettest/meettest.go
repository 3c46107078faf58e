// Package meettest runs both sides of an example in one test.
package meettest

import (
	"bufio"
	"context"
	"io"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/examples/internal/meet"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// Check runs the example on each device, and matches what each side prints.
func Check(t *testing.T, example meet.Example, wantServer, wantClient string) {
	rdmatest.Run(t, func(t *testing.T, d *rdmatest.Device) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		host := d.Addr.String()
		if d.Simulated {
			host = "127.0.0.1"
		}
		output, input := io.Pipe()
		go func() { input.CloseWithError(meet.Run(ctx, example, d.Name, host+":0", true, input)) }()
		server := bufio.NewReader(output)
		listening, err := server.ReadString('\n')
		if err != nil {
			t.Fatal(err)
		}
		var client strings.Builder
		clientErr := make(chan error)
		go func() {
			clientErr <- meet.Run(ctx, example, d.Name, strings.TrimPrefix(listening, "listening on "), false, &client)
		}()
		printed, err := io.ReadAll(server)
		if err != nil || !regexp.MustCompile(wantServer).Match(printed) {
			t.Errorf("the server printed %q, error %v", printed, err)
		}
		if err := <-clientErr; err != nil || !regexp.MustCompile(wantClient).MatchString(client.String()) {
			t.Errorf("the client printed %q, error %v", client.String(), err)
		}
	})
}
