package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
)

// advice names the cure for a failure to connect.
func (s *settings) advice(err error) string {
	switch {
	case errors.As(err, new(*net.DNSError)):
		return "; check the host's name"
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Sprintf("; no answer in %v: check the address and the network, or raise --timeout", s.timeout)
	case !s.nfs.TCP:
		return rdmaAdvice(err)
	case errors.Is(err, syscall.ECONNREFUSED):
		return "; check that an NFS server listens on that port"
	case errors.As(err, new(*net.OpError)) && errors.Is(err, os.ErrPermission) && s.nfs.ReservedPort:
		return "; --reserved-port=false works with exports marked insecure"
	}
	return ""
}
