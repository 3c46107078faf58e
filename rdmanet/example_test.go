package rdmanet_test

import (
	"context"
	"fmt"
	"io"
	"net/http"

	"github.com/verbena-rdma/verbena/rdmanet"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func Example() {
	device, stop := rdmatest.Simulate() // a real host needs none of this
	defer func() { _ = stop() }()

	listener, err := rdmanet.Listen(context.Background(), device.Addr.String()+":8080", nil)
	if err != nil {
		fmt.Println(err)
		return
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "hello over RDMA")
	})}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{DialContext: new(rdmanet.Dialer).DialContext}}
	defer client.CloseIdleConnections()
	response, err := client.Get("http://" + listener.Addr().String())
	if err != nil {
		fmt.Println(err)
		return
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	fmt.Println(string(body), err)
	// Output: hello over RDMA <nil>
}
