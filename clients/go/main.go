// Streams a chat reply from a Lorakeet server.
//
//	buf generate && go mod tidy
//	go run . -adapter pirate "Why is the sky blue?"
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "lorakeet/v1"
)

func main() {
	server := flag.String("server", "127.0.0.1:50051", "HOST:PORT")
	adapter := flag.String("adapter", "", "default: the base model")
	flag.Parse()

	// Every 1.x release of grpc-go has these two. From 1.63 on, grpc.NewClient is preferred.
	connection, err := grpc.Dial(*server, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	question := &pb.Message{Role: "user", Parts: []*pb.Part{{Content: &pb.Part_Text{Text: flag.Arg(0)}}}}
	stream, err := pb.NewInferenceServiceClient(connection).Generate(context.Background(), &pb.GenerateRequest{
		Prompt:   &pb.Prompt{Input: &pb.Prompt_Chat{Chat: &pb.Chat{Messages: []*pb.Message{question}}}},
		Adapter:  *adapter,
		Sampling: &pb.Sampling{Temperature: proto.Float32(0)},
		Stopping: &pb.Stopping{MaxTokens: proto.Uint32(100)},
	})
	for err == nil {
		var response *pb.GenerateResponse
		response, err = stream.Recv()
		fmt.Print(response.GetText())
	}
	if err != io.EOF {
		log.Fatal(err)
	}
	fmt.Println()
}
