// Whoami prints its user and its limits on locked memory.
package main

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

func main() {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	fmt.Printf("user %d, limits %d %d\n", os.Getuid(), limit.Cur, limit.Max)
}
